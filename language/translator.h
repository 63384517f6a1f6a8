// Translation with an encoder-decoder, by beam search. docs/translation.md has the settings.
#pragma once

#include <memory>

#include "data/piece_tokenizer.h"

namespace trestle {

class Beams;
class Model;

struct Translation {
  /// Empty if the model has no tokenizers.
  std::string text;
  /// Without the start token, and with the end token.
  std::vector<TokenId> tokens;
  /// Their log-probability, divided by their number to the power length_penalty.
  float score = 0;
  /// Whether it has as many tokens as it may, and so was probably not finished.
  bool isCut = false;
};

/// It refers to the model, which must outlive it and keep its settings. The weights may change.
class Translator {
 public:
  struct Options {
    /// The most texts that go through the model together.
    int64_t batch = 32;
    /// A limit for each translation, besides the model's own.
    int64_t maxTokens = INT64_MAX;
  };

  /// Whether the model has a translation_target.
  static bool takes(const Model& model);

  Translator(Model& model, const Options& options);
  explicit Translator(Model& model) : Translator(model, {}) {}
  Translator(const Translator&) = delete;
  Translator& operator=(const Translator&) = delete;
  ~Translator();

  /// Each text should be a sentence. A blank one has no tokens and an empty translation. Throws InputError,
  /// before any work, if one is too long.
  std::vector<Translation> translate(const std::vector<std::string>& texts);
  /// The same for texts that are encoded already, each with its end token.
  std::vector<Translation> translateIds(const std::vector<std::vector<TokenId>>& sources);
  /// As `translate` encodes a text, with the same errors.
  std::vector<TokenId> encode(std::string_view text) const;

  /// Spent so far on making plans and on their first runs.
  double setupSeconds() const;

 private:
  void check(const std::vector<TokenId>& source) const;

  std::unique_ptr<Beams> beams_;
  int64_t maxTokens_;
  int64_t sourceTokens_;
  /// The source's and the target's, or none.
  std::vector<PieceTokenizer> tokenizers_;
};

}  // namespace trestle
