#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "data/dataset.h"
#include "data/piece_tokenizer.h"
#include "data/profile.h"
#include "data/tokenizer_trainer.h"
#include "formats/utf8.h"
#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<TokenId>;
using Strings = std::vector<std::string>;
using testing::ElementsAre;

std::string randomWords(std::mt19937& random, size_t bytes) {
  std::string text;
  while (text.size() < bytes) text += "aaabbc  \n."[random() % 10];
  return text;
}

TEST(Tokenizer, StreamsOnlyWholeCharacters) {
  Tokenizer::Decoder decoder(Tokenizer::bytes());
  Strings pieces;
  for (const TokenId id : Tokenizer::bytes().encode("a\u00e9\U0001f600\xe2\x82z\xff\xe2"))
    pieces.push_back(decoder.push(id));
  EXPECT_THAT(pieces,
              ElementsAre("a", "", "\u00e9", "", "", "", "\U0001f600", "", "", "\ufffdz", "\ufffd", ""));
  EXPECT_EQ(decoder.finish(), "\ufffd");
  EXPECT_EQ(decoder.finish(), "");
  std::mt19937 random(1);
  for (int i = 0; i < 20'000; ++i) {
    const std::string piece = decoder.push(static_cast<TokenId>(random() % 259));
    ASSERT_EQ(validUtf8Start(piece), piece);
  }
}

TEST(Tokenizer, RefusesStoredIdsThatAreNotIds) {
  for (const std::string id : {"1e300", "0.5", "-1", "4294967296"}) {
    const std::string pieces =
        R"({"sentencepiece": "", "pieces": ["a"], "unknown": 0, "pad": 0, "start": 0, "end": )" + id + "}";
    EXPECT_TRUE(refuses([&] { pieceSpecFromJson(pieces); }, {"'end' is not an id"}));
    const std::string profile = R"({"labels": {}, "inputs": {"a": {"text": {"end_tokens": [)" + id + "]}}}}";
    EXPECT_TRUE(refuses([&] { profileFromJson(profile); }, {"not an id"}));
  }
}

TEST(Tokenizer, LearnsWhatCountingEveryPairAfreshWould) {
  std::mt19937 random(2);
  TokenizerTrainer trainer(259 + 60, {}, "[^ ]+");
  std::vector<Ids> words;
  for (int i = 0; i < 400; ++i) {
    std::string word = randomWords(random, 1 + (random() % 12));
    std::erase(word, ' ');
    trainer.add(word);
    words.emplace_back(word.begin(), word.end());
  }
  const Tokenizer tokenizer = trainer.train();
  ASSERT_EQ(tokenizer.spec().merges.size(), 60);
  for (const auto& [left, right, result] : tokenizer.spec().merges) {
    std::map<std::pair<TokenId, TokenId>, int> counts;
    for (const Ids& word : words) {
      for (size_t i = 1; i < word.size(); ++i) ++counts[{word[i - 1], word[i]}];
    }
    ASSERT_EQ(std::pair(left, right),
              std::ranges::max_element(counts, {}, [](auto& each) { return each.second; })->first);
    for (Ids& word : words) {
      for (int i = 1; i < std::ssize(word); ++i) {
        if (word[i - 1] == left && word[i] == right) *(word.erase(word.begin() + i) - 1) = result;
      }
    }
  }
  for (const Ids& word : words) EXPECT_EQ(tokenizer.encode(tokenizer.decode(word)), word);
}

class TextSet : public testing::Test {
 protected:
  struct Rows {
    Ids inputs;
    Ids labels;
  };

  TextSet() {
    if (const char* given = std::getenv("XDG_CACHE_HOME")) cacheBefore_ = given;
    setenv("XDG_CACHE_HOME", cache.path().c_str(), 1);
  }
  ~TextSet() override { setenv("XDG_CACHE_HOME", cacheBefore_.c_str(), 1); }

  static Rows read(const fs::path& file, int64_t length, Strings settings = {}, int64_t ids = 259) {
    settings.push_back("path=" + file.string());
    const std::unique_ptr<Samples> samples = createDataset("text", settings)
                                                 ->open({{"in", {1, 1, length}, Field::Role::input, ids},
                                                         {"out", {1, length, ids}, Field::Role::classes}},
                                                        0);
    std::vector<int64_t> all(samples->size());
    std::iota(all.begin(), all.end(), 0);
    std::vector<float> inputs(all.size() * length);
    Ids labels(inputs.size());
    samples->gather(all, 0, reinterpret_cast<std::byte*>(inputs.data()));
    samples->gather(all, 1, reinterpret_cast<std::byte*>(labels.data()));
    return {{inputs.begin(), inputs.end()}, labels};
  }

  /// The inputs, then the labels, with ^ for BOS, < and > around turns, and _ for no loss or a zero.
  Strings shown(const std::string& name, std::string_view text, int64_t length,
                const Strings& settings = {}) const {
    const Rows rows = read(folder.write(name, text), length, settings);
    Strings lines;
    for (const Ids* ids : {&rows.inputs, &rows.labels}) {
      std::string& line = lines.emplace_back();
      for (int64_t i = 0; const TokenId id : *ids) {
        if (i++ % length == 0 && i > 1) line += '|';
        const char special = id >= 256 ? "^<>"[id - 256] : '_';
        line += id > 0 && id < 256 ? static_cast<char>(id) : special;
      }
    }
    return lines;
  }

  TempDir folder;
  TempDir cache;

 private:
  std::string cacheBefore_;
};

TEST_F(TextSet, CutsAStreamIntoRows) {
  EXPECT_THAT(shown("a.txt", "abcdef", 3), ElementsAre("^ab|cde|f^_", "abc|def|^__"));
  EXPECT_THAT(shown("a.txt", "abcde", 3), ElementsAre("^ab|cde", "abc|de^"));
  EXPECT_THAT(read(folder.write("a.txt", "abc"), 2, {}, 256).labels, ElementsAre('b', 'c'));
}

TEST_F(TextSet, ReadsFilesAsPeopleSaveThem) {
  for (const char* text : {"a\nb\n\n \nc\n", "\ufeffa\r\nb\r\n\r\n \r\nc\r\n"}) {
    EXPECT_EQ(shown("a.txt", text, 10)[0], "^a\nb\n\n \nc\n");
    EXPECT_EQ(shown("a.txt", text, 6, {"documents=line"})[0], "^a^b^c");
    EXPECT_EQ(shown("a.txt", text, 6, {"documents=paragraph"})[0], "^a\nb^c");
  }
  EXPECT_EQ(shown("a.JSONL", "\ufeff{\"Body\": \"a\\n\"}\r\n\r\n{\"Body\": \"\"}\n{\"Body\": \"b\"}", 5,
                  {"field=Body"})[0],
            "^a\n^b");
  EXPECT_EQ(shown("a.txt", "<|endoftext|>", 14)[0], "^<|endoftext|>");
}

TEST_F(TextSet, HasLossOnTheAssistantsTurnsOnly) {
  const std::string line =
      R"({"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]})";
  EXPECT_THAT(shown("a.jsonl", line + "\n" + R"({"text": "x"})", 28),
              ElementsAre("^<user\nhi>\n<assistant\nyo>\n^x", "_____________________yo>__x^"));
}

TEST_F(TextSet, PacksByBestFit) {
  EXPECT_THAT(shown("a.txt", "a\nbbb\ncc\nddd\n123456789", 6, {"documents=line", "packing=best_fit"}),
              ElementsAre("^12345|^6789^|^bbb^a|^ddd^^|^cc^^^", "123456|_789^_|bbb^a^|ddd^__|cc^___"));
}

TEST_F(TextSet, PredictsEveryTokenOnceWhateverThePacking) {
  std::mt19937 random(3);
  std::string text;
  std::map<std::pair<TokenId, TokenId>, int> expected;
  for (int document = 0; document < 300; ++document) {
    TokenId last = 256;
    for (size_t i = 1 + (random() % 40); i > 0; --i) {
      text += static_cast<char>('a' + (random() % 26));
      ++expected[{std::exchange(last, text.back()), text.back()}];
    }
    ++expected[{last, 256}];
    text += '\n';
  }
  for (const std::string packing : {"stream", "best_fit"}) {
    for (const int64_t length : {2, 7, 41, 128}) {
      const Rows rows = read(folder.write("a.txt", text), length, {"documents=line", "packing=" + packing});
      std::map<std::pair<TokenId, TokenId>, int> found;
      for (size_t i = 0; i < rows.inputs.size(); ++i) {
        if (rows.labels[i] >= 0) ++found[{rows.inputs[i], rows.labels[i]}];
        ASSERT_TRUE(packing == "stream" || i % length != 0 || rows.inputs[i] == 256);
      }
      EXPECT_EQ(found, expected) << packing << length;
      EXPECT_TRUE(length < 41 || rows.inputs.size() < text.size() * 1.05) << packing << length;
    }
  }
}

TEST_F(TextSet, GivesALargeFileTheTokensOfItsWhole) {
  std::mt19937 random(4);
  const std::string text = randomWords(random, 3'300'000);
  TokenizerTrainer trainer(400);
  trainer.add(text.substr(0, 50'000));
  const Tokenizer tokenizer = trainer.train();
  tokenizer.save(folder.path() / "t.json");
  Ids expected = tokenizer.encode(text);
  expected.push_back(*tokenizer.bos());
  const std::string setting = "tokenizer_path=" + (folder.path() / "t.json").string();
  EXPECT_TRUE(read(folder.write("a.txt", text), std::ssize(expected), {setting}, 400).labels == expected);
  EXPECT_TRUE(refuses([&] { read(folder.write("a.txt", text + "\xe9"), 8); },
                      {fmt::format("a.txt:{}: ", std::ranges::count(text, '\n') + 1)}));
}

TEST_F(TextSet, KeepsItsTokensUntilTheTextChanges) {
  const fs::path file = folder.write("a.txt", "abc");
  read(file, 4);
  const fs::path tokens = *fs::directory_iterator(cache.path() / "trestle/text");
  const fs::file_time_type earlier = fs::last_write_time(tokens) - std::chrono::hours(1);
  fs::last_write_time(tokens, earlier);
  read(file, 2);
  EXPECT_EQ(fs::last_write_time(tokens), earlier);

  fs::resize_file(tokens, fs::file_size(tokens) - 4);
  EXPECT_THAT(read(file, 4).labels, ElementsAre('a', 'b', 'c', 256));
  const fs::file_time_type written = fs::last_write_time(file);
  fs::last_write_time(folder.write("a.txt", "xyz"), written);
  EXPECT_THAT(read(file, 4).labels, ElementsAre('x', 'y', 'z', 256));
  for (const fs::path& each : {tokens.parent_path(), folder.path()})
    EXPECT_EQ(std::distance(fs::directory_iterator(each), {}), 1);

  setenv("XDG_CACHE_HOME", file.c_str(), 1);
  EXPECT_TRUE(refuses([&] { read(file, 4); }, {"set XDG_CACHE_HOME"}));
}

TEST_F(TextSet, NamesTheLineOfAFault) {
  const std::map<std::string, std::string> faults{
      {"{\"text\": \"caf\xe9\"}", "0xe9 is not UTF-8"},
      {R"({"text": "a")", "not valid JSON"},
      {R"({"body": "a"})", "no 'text', only body"},
      {R"({"text": null})", "must be a string"},
      {"[1]", "must be a JSON object"},
      {R"({"messages": [{"role": "user"}]})", "no 'content'"},
      {R"({"messages": [{"role": "user", "content": ""}]})", "nothing to learn"},
      {R"({"messages": [{"role": "usr", "content": ""}, {"role": "assistant", "content": ""}]})",
       "did you mean 'user'"}};
  for (const auto& fault : faults) {
    const fs::path file = folder.write("a.jsonl", "{\"text\": \"a\"}\n\n" + fault.first + "\n");
    EXPECT_TRUE(refuses([&] { read(file, 4); }, {"a.jsonl:3: ", fault.second}));
  }
  EXPECT_TRUE(refuses([&] { read(folder.write("a.txt", "\xff\xfez"), 4); }, {"a.txt is UTF-16"}));
  EXPECT_TRUE(refuses([&] { read(folder.write("a.txt", "a\rb\r"), 4); }, {"a.txt ends its lines with CR"}));
  EXPECT_TRUE(refuses([&] { read(folder.write("a.txt", ""), 4); }, {"there is no text"}));
}

TEST_F(TextSet, RefusesAModelThatDoesNotFit) {
  const fs::path file = folder.write("a.txt", "a\nb");
  EXPECT_TRUE(refuses([&] { read(file, 4, {}, 200); }, {"has 256 tokens", "[in] takes 200"}));
  EXPECT_TRUE(refuses([&] { read(file, 4, {}, 0); }, {"go to an embedding"}));
  EXPECT_TRUE(refuses([&] { read(file, 4, {"packing=best_fit"}, 256); }, {"259 ids"}));
  EXPECT_TRUE(refuses([&] { read(file, 4, {"documents=line"}, 256); }, {"259 ids"}));
  EXPECT_TRUE(refuses([&] { read(file, 1, {"packing=best_fit"}); }, {"at least 2"}));
}

}  // namespace
}  // namespace trestle::test
