// Byte-level BPE: from text to ids and back.
#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "formats/tokenizer_json.h"

namespace trestle {

// The special tokens of tokenizers that are made here. The last two frame each turn of a conversation.
inline constexpr std::string_view documentToken = "<|endoftext|>";
inline constexpr std::string_view turnStartToken = "<|im_start|>";
inline constexpr std::string_view turnEndToken = "<|im_end|>";

/// What the text of a special token becomes. Text from users must never give the token.
enum class Specials : uint8_t { asText, asTokens };

/// Never changes, so threads may share it, and is cheap to copy.
class Tokenizer {
 public:
  class Encoder;
  class Decoder;

  /// Throws InputError if a pattern is not valid.
  explicit Tokenizer(TokenizerSpec spec);
  /// Reads a tokenizer.json, or the one in a checkpoint.
  static Tokenizer load(const std::filesystem::path& path);
  /// Each byte is its own id, and the three special tokens above may follow.
  static Tokenizer bytes(bool withSpecials = true);
  void save(const std::filesystem::path& path) const;

  const TokenizerSpec& spec() const;
  /// One more than the largest id.
  TokenId size() const;
  /// The id of an added token.
  std::optional<TokenId> find(std::string_view text) const;
  /// What starts a document: the token that the file puts before every text, else the first special one.
  std::optional<TokenId> bos() const;

  /// Takes any bytes, and adds no token of its own. For many texts an Encoder is faster.
  std::vector<TokenId> encode(std::string_view text, Specials specials = Specials::asText) const;
  /// The bytes that were encoded, after any NFC or space in front. Throws InputError for an id with no token.
  std::string decode(std::span<const TokenId> ids) const;

 private:
  struct Tables;
  std::shared_ptr<const Tables> tables_;
};

/// Remembers the words that it has met. For one thread.
class Tokenizer::Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer);
  Encoder(Encoder&&) noexcept;
  ~Encoder();

  void append(std::string_view text, std::vector<TokenId>& ids, Specials specials = Specials::asText);

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

/// Decodes one token at a time into valid UTF-8. Bytes that can be no character become U+FFFD.
class Tokenizer::Decoder {
 public:
  explicit Decoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  /// The characters that the token completes.
  std::string push(TokenId id);
  /// Ends the text: U+FFFD if a character is unfinished.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string pending_;
};

}  // namespace trestle
