// Marian's tokenizer: SentencePiece cuts the text, and a vocabulary of the model's own numbers the pieces.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>

#include "formats/tokenizer_json.h"

namespace sentencepiece {
class SentencePieceProcessor;
}

namespace trestle {

struct PieceSpec {
  /// The bytes of a .spm file.
  std::string model;
  /// By id. Empty where an id has no piece.
  std::vector<std::string> pieces;
  TokenId unknown = 0;
  TokenId end = 0;
  TokenId pad = 0;
  /// What a decoder is given before the first token.
  TokenId start = 0;
};

/// As a checkpoint keeps it.
std::string toJson(const PieceSpec& spec);
PieceSpec pieceSpecFromJson(const std::string& text);

class PieceTokenizer {
 public:
  static constexpr size_t longestText = size_t{1} << 20;

  /// Throws InputError if SentencePiece cannot read the model.
  explicit PieceTokenizer(PieceSpec spec);

  /// With the end token. A language code such as >>fra<< at the very start is one token, and the text of a
  /// special token stays text.
  std::vector<TokenId> encode(std::string_view text) const;
  /// Without the special tokens.
  std::string decode(std::span<const TokenId> ids) const;

  const PieceSpec& spec() const { return spec_; }
  int64_t size() const { return std::ssize(spec_.pieces); }

 private:
  bool isSpecial(TokenId id) const { return id == spec_.unknown || id == spec_.end || id == spec_.pad; }

  PieceSpec spec_;
  std::unordered_map<std::string, TokenId> ids_;
  std::shared_ptr<sentencepiece::SentencePieceProcessor> processor_;
};

}  // namespace trestle
