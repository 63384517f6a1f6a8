// Hugging Face's tokenizer.json, as far as it describes a byte-level BPE.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trestle {

using TokenId = int32_t;
/// Ids reach a model as f32, which holds every whole number up to here.
constexpr TokenId mostTokens = 1 << 24;

/// In the order of the work.
struct TokenizerSpec {
  /// Found in the text before it is split.
  struct Added {
    std::string text;
    TokenId id = 0;
    bool special = true;
    /// Whether it is looked for after NFC.
    bool normalized = false;
  };
  struct Merge {
    TokenId left;
    TokenId right;
    TokenId result;
  };

  std::vector<Added> added;
  bool nfc = false;
  /// Each cuts the pieces so far into its matches and what lies between them.
  std::vector<std::string> patterns;
  /// Whether each piece then gets a space in front, if it has none.
  bool prefixSpace = false;
  /// Whether GPT-2's pattern cuts them last.
  bool gpt2Pattern = false;
  /// By id, as `spell` gives them. Empty where the id is unused, or only an added token's.
  std::vector<std::string> vocabulary;
  /// Whether a word that is in the vocabulary is taken whole.
  bool ignoreMerges = false;
  /// The first one is applied first.
  std::vector<Merge> merges;
  /// The added token that the file puts before every text.
  std::optional<TokenId> bos;
};

/// Reads versions 1.0 and 2.0. Throws InputError naming any part that it cannot follow exactly.
TokenizerSpec tokenizerFromJson(std::string_view text);
/// Version 1.0. Equal tokenizers give equal text.
std::string toJson(const TokenizerSpec& spec);

/// The format has a printable character for each byte.
std::string spell(std::string_view bytes);
/// Nothing if a character stands for no byte.
std::optional<std::string> unspell(std::string_view spelling);

}  // namespace trestle
