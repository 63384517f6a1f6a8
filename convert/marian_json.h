// The JSON files of a Marian folder. Reading throws InputError that names the field.
#pragma once

#include "convert/marian.h"
#include "data/piece_tokenizer.h"

namespace trestle {

/// From config.json; nothing if that is of another architecture.
std::optional<Marian> marianFromConfig(std::string_view text);
std::string toConfig(const Marian& marian);

/// From generation_config.json, or from config.json for a folder without one.
Marian::Search searchFromConfig(std::string_view text, const Marian& marian);
std::string toGenerationConfig(const Marian& marian);

/// tokenizer_config.json.
struct PieceSettings {
  std::string unknown = "<unk>";
  std::string end = "</s>";
  std::string pad = "<pad>";
  /// Whether the target has a vocabulary of its own.
  bool separate = false;
};
PieceSettings pieceSettingsFromConfig(std::string_view text);
std::string toTokenizerConfig(const PieceSettings& settings, int64_t positions);

/// vocab.json, for a model with so many `tokens`: the pieces and the special ids.
PieceSpec pieceSpecFromVocabulary(std::string_view text, const PieceSettings& settings, int64_t tokens);
std::string toVocabulary(const PieceSpec& spec);

}  // namespace trestle
