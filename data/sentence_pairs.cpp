// Sentences and their translations, as a translation model is trained on them.
#include <cstring>

#include "data/arrays.h"
#include "data/piece_tokenizer.h"
#include "formats/text_file.h"

namespace trestle {
namespace {

/// Sentences of any length, one after another.
struct Sentences {
  std::vector<TokenId> ids;
  std::vector<size_t> starts{0};
  TokenId pad;

  std::span<const TokenId> operator[](int64_t index) const {
    return std::span(ids).subspan(starts[index], starts[index + 1] - starts[index]);
  }
};

/// The columns are the source, the translation after the start token, and the translation as the label.
class Pairs final : public Samples {
 public:
  Pairs(std::array<Sentences, 2> sides, TokenId start, const std::vector<Field>& fields)
      : Samples(std::ssize(sides[0].starts) - 1, {Column::of(fields[0], Column::Encoding::plain),
                                                  Column::of(fields[1], Column::Encoding::plain),
                                                  Column::of(fields[2], Column::Encoding::classIds)}),
        sides_(std::move(sides)),
        start_(start) {}

 private:
  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    const Sentences& side = sides_[column == 0 ? 0 : 1];
    std::vector<TokenId> row(side[index].begin(), side[index].end());
    if (column == 1) row.insert(row.begin(), start_);
    row.resize(out.size() / sizeof(TokenId), column == 2 ? -1 : side.pad);
    const std::vector<float> input(row.begin(), row.end());
    std::memcpy(out.data(), column == 2 ? static_cast<const void*>(row.data()) : input.data(), out.size());
  }

  std::array<Sentences, 2> sides_;
  TokenId start_;
};

class SentencePairs final : public Dataset {
  bool hasNames() const override { return true; }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    checkFields(fields);
    const std::array tokenizers{tokenizerOf(fields[0]), tokenizerOf(fields[1])};
    std::array sides{Sentences{.pad = tokenizers[0].spec().pad}, Sentences{.pad = tokenizers[1].spec().pad}};
    const auto add = [&](const Document& line) {
      const std::string_view text = line.text;
      if (const auto tabs = std::ranges::count(text, '\t'); tabs != 1)
        throw InputError("expected a sentence, a tab and its translation, but there are {} tabs", tabs);
      const std::array texts{text.substr(0, text.find('\t')), text.substr(text.find('\t') + 1)};
      for (size_t i = 0; i < sides.size(); ++i) {
        const std::vector<TokenId> ids = tokenizers[i].encode(texts[i]);
        if (std::ssize(ids) > fields[i].shape[2]) {
          throw InputError("there are {} tokens for {}; raise its input_shape, or remove the line",
                           ids.size(), toString(fields[i]));
        }
        sides[i].ids.insert(sides[i].ids.end(), ids.begin(), ids.end());
        sides[i].starts.push_back(sides[i].ids.size());
      }
    };
    try {
      for (const std::filesystem::path& path : *paths_) {
        const TextFile file(path, TextFile::Unit::line, "");
        for (const std::string_view block : file.blocks()) file.read(block, add);
      }
    } catch (const InputError& problem) {
      throw paths_.error(problem.what());
    }
    if (sides[0].ids.empty()) throw paths_.error("there are no sentences");
    return std::make_unique<Pairs>(std::move(sides), tokenizers[1].spec().start, fields);
  }

  void checkFields(const std::vector<Field>& fields) const {
    const auto holdsIds = [](const Field& field) {
      return field.idCount > 0 && field.shape.count() == field.shape[2];
    };
    if (fields.size() != 3 || !holdsIds(fields[0]) || !holdsIds(fields[1]) || !fields[2].skipsNegatives ||
        fields[2].shape != Dims{1, fields[1].shape[2], fields[1].idCount})
      throw error("needs a translation model, with a source and a target of ids and a cross_tokens loss");
  }

  PieceTokenizer tokenizerOf(const Field& input) const {
    if (input.known.tokenizer.empty())
      throw error(fmt::format("needs the tokenizers of an imported model, and [{}] has none", input.name));
    PieceTokenizer tokenizer(pieceSpecFromJson(input.known.tokenizer));
    if (tokenizer.size() > input.idCount) {
      throw error(fmt::format("the tokenizer has {} tokens, but [{}] takes {} ids", tokenizer.size(),
                              input.name, input.idCount));
    }
    return tokenizer;
  }

  Property<ArrayFiles::Paths> paths_{this, "path", required,
                                     "UTF-8 files with a sentence, a tab and its translation on each line.",
                                     ArrayFiles::paths()};
};

const bool registered = datasetTypes().add<SentencePairs>(
    "sentence_pairs", "Sentences and their translations, encoded with a translation model's own tokenizers.");

}  // namespace
}  // namespace trestle
