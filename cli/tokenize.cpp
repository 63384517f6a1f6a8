#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "cli/options.h"
#include "cli/output.h"
#include "data/tokenizer_trainer.h"
#include "formats/text_file.h"

namespace trestle::cli {
namespace {

constexpr int64_t inputLimit = int64_t{1} << 30;

/// From the command line, else a file, else standard input.
std::string inputOf(const TokenizeOptions& own) {
  return own.text ? *own.text : readFile(own.files.empty() ? "/dev/stdin" : own.files[0], inputLimit);
}

}  // namespace

void trainTokenizer(const Options& options) {
  const TokenizeOptions& own = options.tokenize;
  TokenizerTrainer trainer(own.size, own.specials, own.pattern);
  if (endingOf(own.tokenizer) != ".json")
    throw InputError("--output {}: a tokenizer's file must end in .json", own.tokenizer);
  checkWritable(own.tokenizer);
  for (const std::string& path : own.files) {
    const TextFile file(path, std::nullopt, own.field);
    std::error_code ignored;
    if (std::filesystem::equivalent(path, own.tokenizer, ignored))
      throw InputError("--output would replace the text in {}", path);
    for (const std::string_view block : file.blocks()) {
      file.read(block, [&](const Document& document) {
        trainer.add(document.text);
        for (const Message& message : document.messages) {
          trainer.add(message.role);
          trainer.add(message.content);
        }
      });
    }
  }
  const Tokenizer tokenizer = trainer.train();
  if (tokenizer.size() < own.size)
    warn(fmt::format("the text repeats too little for {} tokens", grouped(own.size)));
  tokenizer.save(own.tokenizer);
  print(fmt::format("wrote {} tokens to {}", grouped(tokenizer.size()), own.tokenizer));
}

void encodeText(const Options& options) {
  const TokenizeOptions& own = options.tokenize;
  const Tokenizer tokenizer = Tokenizer::load(own.tokenizer);
  const std::vector<TokenId> ids =
      tokenizer.encode(inputOf(own), own.readsSpecials ? Specials::asTokens : Specials::asText);
  print(own.counts ? std::to_string(ids.size()) : fmt::format("{}", fmt::join(ids, " ")));
}

void decodeIds(const Options& options) {
  const Tokenizer tokenizer = Tokenizer::load(options.tokenize.tokenizer);
  std::string text = inputOf(options.tokenize);
  std::ranges::replace_if(text, [](char each) { return each == ',' || each == '[' || each == ']'; }, ' ');
  std::istringstream words(std::move(text));
  std::vector<TokenId> ids;
  for (std::string word; words >> word;) {
    const auto [end, failure] = std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (failure != std::errc() || end != word.data() + word.size())
      throw InputError("'{:.40}' is not an id", word);
  }
  const std::string bytes = tokenizer.decode(ids);
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) != bytes.size() || std::fflush(stdout) != 0)
    throw Error("cannot write to standard output");
}

}  // namespace trestle::cli
