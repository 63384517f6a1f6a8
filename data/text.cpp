// The text data set. Its tokens are kept in a file: a line that says what they were made from, padded to a
// multiple of 8 bytes; the tokens as i32; and a Trailer.
#include <cstring>
#include <ostream>

#include "data/arrays.h"
#include "data/token_rows.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// Raised whenever the same input would give another file.
constexpr int cacheVersion = 1;

struct Trailer {
  int64_t tokens = 0;
  Packed packed;
};

struct TokenFile {
  std::shared_ptr<const MappedFile> file;
  std::span<const TokenId> tokens;
  Packed packed;
};

std::string hashOf(std::string_view text) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(text));
}

fs::path cacheFolder() {
  const fs::path given = std::getenv("XDG_CACHE_HOME") != nullptr ? std::getenv("XDG_CACHE_HOME") : "";
  const fs::path home = std::getenv("HOME") != nullptr ? std::getenv("HOME") : "";
  if (!given.is_absolute() && !home.is_absolute()) throw InputError("there is no home folder");
  return (given.is_absolute() ? given : home / ".cache") / "trestle" / "text";
}

/// Changes with the text. A file's time can be too coarse for that, and all of a large one too slow to read.
std::string stampOf(const fs::path& path) {
  const MappedFile file(path);
  return fmt::format("{} {} {}\n", file.text().size(), fs::last_write_time(path).time_since_epoch().count(),
                     hashOf(file.text().substr(0, size_t{1} << 26)));
}

/// Nothing unless it is there, whole, and starts with `header`.
std::optional<TokenFile> openTokens(const fs::path& path, const std::string& header) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return std::nullopt;
  auto file = std::make_shared<const MappedFile>(path);
  const std::string_view text = file->text();
  if (!text.starts_with(header) || text.size() < header.size() + sizeof(Trailer)) return std::nullopt;
  Trailer trailer;
  std::memcpy(&trailer, text.data() + text.size() - sizeof trailer, sizeof trailer);
  const size_t bytes = text.size() - header.size() - sizeof trailer;
  if (bytes != trailer.tokens * sizeof(TokenId)) return std::nullopt;
  const std::span tokens(reinterpret_cast<const TokenId*>(text.data() + header.size()), trailer.tokens);
  return TokenFile{std::move(file), tokens, trailer.packed};
}

/// Row i starts at token i * stride. Its labels are one token later than its inputs.
class TokenRows final : public Samples {
 public:
  TokenRows(TokenFile file, int64_t stride, std::vector<Column> columns)
      : Samples((std::ssize(file.tokens) - 2 + stride) / stride, std::move(columns)),
        file_(std::move(file)),
        stride_(stride) {}

 private:
  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    const std::span<const TokenId> row = file_.tokens.subspan((index * stride_) + column);
    for (size_t i = 0; i < out.size() / sizeof(TokenId); ++i) {
      const TokenId token = i < row.size() ? row[i] : noLoss;
      const auto input = static_cast<float>(token & ~noLoss);
      const TokenId label = (token & noLoss) != 0 ? -1 : token;
      std::memcpy(&out[i * sizeof token], column == 0 ? static_cast<const void*>(&input) : &label,
                  sizeof token);
    }
  }

  TokenFile file_;
  int64_t stride_;
};

class Text final : public Dataset {
 public:
  bool hasNames() const override { return true; }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    checkFields(fields);
    const int64_t length = fields[0].shape[2];
    const int64_t ids = std::min(fields[0].idCount, fields[1].shape[2]);
    const Tokenizer tokenizer = chooseTokenizer(fields[0], ids);
    if (tokenizer.size() > ids) {
      throw error(fmt::format(
          "the tokenizer has {} tokens, but [{}] takes {} ids and [{}] predicts {}; raise in_dim and unit",
          tokenizer.size(), fields[0].name, fields[0].idCount, fields[1].name, fields[1].shape[2]));
    }
    const bool bestFit = *packing_ == "best_fit";
    if (bestFit && length < 2) throw packing_.error("a row must be at least 2 tokens long");
    if (bestFit && !tokenizer.bos()) throw packing_.error(lacksBos());

    std::string json = toJson(tokenizer.spec());
    TokenFile file = tokenFile(tokenizer, json, bestFit ? std::optional(length) : std::nullopt);
    if (file.tokens.size() < 2) throw paths_.error("there is no text");
    if (file.packed.documents > std::ssize(*paths_) && !tokenizer.bos()) throw error(lacksBos());
    if (file.packed.cutConversations > 0) {
      warn(error(fmt::format("has conversations longer than a row of {} tokens ({} of {}); they go on in "
                             "other rows, without their start",
                             length, file.packed.cutConversations, file.packed.documents))
               .what());
    }
    auto samples =
        std::make_unique<TokenRows>(std::move(file), bestFit ? length + 1 : length,
                                    std::vector{Column::of(fields[0], Column::Encoding::plain),
                                                Column::of(fields[1], Column::Encoding::classIds)});
    samples->names[0].tokenizer = std::move(json);
    return samples;
  }

 private:
  static std::string lacksBos() {
    return fmt::format(
        "needs a special token to start each document, and the tokenizer has none; bytes have one if the "
        "model has {} ids",
        Tokenizer::bytes().size());
  }

  void checkFields(const std::vector<Field>& fields) const {
    if (fields.size() != 2 || fields[1].role == Field::Role::input)
      throw error("is text, which needs a model with one input and one label");
    const int64_t length = fields[0].shape[2];
    if (fields[0].idCount == 0 || fields[0].partlyIds || fields[0].shape.count() != length)
      throw error(fmt::format("is text, so {}, must be 1:1:T and go to an embedding", toString(fields[0])));
    if (fields[1].role != Field::Role::classes || fields[1].shape[0] != 1 || fields[1].shape[1] != length) {
      throw error(fmt::format("is text, so {}, must be 1:{}:V, a softmax over the V tokens with loss = cross",
                              toString(fields[1]), length));
    }
  }

  Tokenizer chooseTokenizer(const Field& input, int64_t ids) const {
    std::optional<Tokenizer> known;
    if (!input.known.tokenizer.empty()) known.emplace(tokenizerFromJson(input.known.tokenizer));
    if (!tokenizer_.has()) return known ? *known : Tokenizer::bytes(ids >= Tokenizer::bytes().size());
    // A checkpoint still names the file, but does not need it.
    std::error_code ignored;
    if (known && input.keepsClasses && !fs::exists(*tokenizer_, ignored)) return *known;
    try {
      Tokenizer own = Tokenizer::load(*tokenizer_);
      if (!known || toJson(own.spec()) == toJson(known->spec())) return own;
      const char* problem = "it is not the tokenizer that the model was trained with";
      if (input.keepsClasses) throw InputError("{}; leave the key out to use that one", problem);
      warn(tokenizer_.error(problem).what());
      return own;
    } catch (const InputError& problem) {
      throw tokenizer_.error(problem.what());
    }
  }

  std::optional<TextFile::Unit> unit() const {
    if (!documents_.has()) return std::nullopt;
    return static_cast<TextFile::Unit>(std::ranges::find(units(), *documents_) - units().begin());
  }

  /// The settings give the file its name, so that a changed text replaces its old tokens.
  TokenFile tokenFile(const Tokenizer& tokenizer, const std::string& json,
                      std::optional<int64_t> rowLength) const {
    std::vector<std::unique_ptr<TextFile>> files;
    std::string settings = fmt::format("{} {} {}\n", hashOf(json), rowLength.value_or(0), hashOf(*field_));
    std::string stamps;
    try {
      for (const fs::path& path : *paths_) {
        files.push_back(std::make_unique<TextFile>(path, unit(), *field_));
        settings +=
            fmt::format("{} {}\n", static_cast<int>(files.back()->unit()), fs::canonical(path).string());
        stamps += stampOf(path);
      }
    } catch (const InputError& problem) {
      throw paths_.error(problem.what());
    }
    const std::string header =
        fmt::format("{:<63}\n", fmt::format("trestle tokens {} {}", cacheVersion, hashOf(settings + stamps)));
    fs::path path;
    try {
      path = cacheFolder() / (hashOf(settings) + ".tokens");
      if (std::optional<TokenFile> cached = openTokens(path, header)) return *std::move(cached);
      std::error_code ignored;
      fs::create_directories(path.parent_path(), ignored);
      checkWritable(path);
    } catch (const InputError& problem) {
      throw error(fmt::format("cannot keep its tokens: {}; set XDG_CACHE_HOME to a folder with room for them",
                              problem.what()));
    }
    writeAtomically(path, [&](std::ostream& out) {
      out << header;
      Trailer trailer{.packed = packDocuments(files, tokenizer, rowLength, out)};
      trailer.tokens = (static_cast<int64_t>(out.tellp()) - std::ssize(header)) / int64_t{sizeof(TokenId)};
      writeBytes(out, std::as_bytes(std::span(&trailer, 1)));
    });
    if (std::optional<TokenFile> written = openTokens(path, header)) return *std::move(written);
    throw Error("another process changed {}; try again", path.string());
  }

  /// In the order of TextFile::Unit.
  static const std::vector<std::string>& units() {
    static const std::vector<std::string> names{"file", "paragraph", "line", "json"};
    return names;
  }

  Property<ArrayFiles::Paths> paths_{
      this, "path", required, "UTF-8 files of plain text or JSON Lines. They may be larger than memory.",
      ArrayFiles::paths()};
  Property<fs::path> tokenizer_{
      this, "tokenizer_path", unset,
      "A tokenizer.json. By default the one that the model was trained with, or else bytes are the tokens.",
      kinds::inputPath()};
  Property<std::string> documents_{this, "documents", unset,
                                   "What a document is. By default a line of JSON in a .jsonl, .ndjson or "
                                   ".json file, and otherwise the file.",
                                   kinds::oneOf(units())};
  Property<std::string> field_{
      this,
      "field",
      "text",
      "The JSON key of the text. A line without it is a conversation under `messages`.",
      {"a JSON key", [](const Setting& setting) { return std::optional(setting.value); }}};
  Property<std::string> packing_{
      this, "packing", "stream",
      "One stream cut into rows, or rows of whole documents that each start with a BOS token.",
      kinds::oneOf({"stream", "best_fit"})};
};

const bool registered = datasetTypes().add<Text>("text",
                                                 "Text or conversations as rows of tokens, each labelled "
                                                 "with the next. They are tokenised once, into a cache.");

}  // namespace
}  // namespace trestle
