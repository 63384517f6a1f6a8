// Spares the pattern most of its work. A few bytes usually settle what word they start with, whatever
// follows. Which bytes those are is only guessed, and the pattern is asked about each new guess, so a wrong
// one costs nothing but time.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "formats/tokenizer_json.h"

namespace trestle {

/// Where words seem to start in a stretch of text. Knowing that early lets the look-ups of several overlap.
class WordStarts {
 public:
  static constexpr size_t stretch = 1024;

  /// Reads one byte more than a stretch. The first start is 0, and the last is `stretch`.
  explicit WordStarts(const char* text) {
    std::array<uint8_t, stretch + 1> kinds;  // NOLINT(*-member-init)
    std::array<uint8_t, stretch> follows;    // NOLINT(*-member-init)
    // A word is a run of one kind. A space before another kind starts a word of that kind.
#pragma GCC ivdep
    for (size_t i = 0; i < stretch; ++i) {
      const uint8_t own = kindOf(text[i]);
      const uint8_t next = kindOf(text[i + 1]);
      const uint8_t ifSpace = next != blank ? next + 4 : blank;
      kinds[i] = text[i] == ' ' ? ifSpace : own;
    }
    kinds[stretch] = 4;
    for (size_t i = 0; i < stretch; ++i) follows[i] = (kinds[i] & 3U) != kinds[i + 1] ? 1 : 0;
    size_t count = 1;
    places_[0] = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < stretch; ++i) {
      places_[count] = i + 1;
      count += follows[i];
    }
  }

  uint16_t* begin() { return places_.data(); }

 private:
  static constexpr uint8_t blank = 3;
  static uint8_t kindOf(uint8_t byte) {
    const uint8_t isLetter = uint8_t{static_cast<uint8_t>((byte | 32U) - 'a') < 26} | uint8_t{byte > 127};
    return isLetter | (static_cast<uint8_t>(byte - '0') < 10 ? 2 : 0) | (byte <= ' ' ? blank : 0);
  }

  std::array<uint16_t, stretch + 2> places_;
};

/// Up to 15 bytes, and their number.
class Opening {
 public:
  /// So many bytes must be there to read.
  static constexpr size_t reach = 16;

  Opening() = default;
  /// A word, and the byte that shows where it ends: after blanks that is the second.
  Opening(const char* word, size_t length) {
    static constexpr std::array<uint8_t, 2 * reach> masks{255, 255, 255, 255, 255, 255, 255, 255,
                                                          255, 255, 255, 255, 255, 255, 255, 255};
    const size_t size = std::min(length + (static_cast<uint8_t>(word[length - 1]) <= ' ' ? 2 : 1), reach - 1);
    for (size_t i = 0; i < 2; ++i)
      words_[i] = wordAt(word + (8 * i)) & wordAt(&masks[reach - size + (8 * i)]);
    words_[1] |= uint64_t{size} << sizeShift;
  }

  size_t size() const { return (words_[1] >> sizeShift) & 255U; }
  size_t hash() const {
    return (words_[0] ^ (words_[0] >> 29U) ^ std::rotl(words_[1], 17)) * 0x9e3779b97f4a7c15U >> 40U;
  }
  bool operator==(const Opening& other) const {
    return ((words_[0] ^ other.words_[0]) | (words_[1] ^ other.words_[1])) == 0;
  }

 private:
  static constexpr unsigned sizeShift = std::endian::native == std::endian::little ? 56 : 0;
  static uint64_t wordAt(const void* bytes) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, sizeof word);
    return word;
  }

  std::array<uint64_t, 2> words_{};
};

/// With the word that it starts with: half a line of the processor's cache.
struct alignas(32) KnownOpening {
  Opening opening;
  /// Of the word. 0 if the opening does not settle it.
  uint8_t length = 0;
  /// 0 if there is no room for the ids.
  uint8_t count = 0;
  std::array<TokenId, 3> ids{};
};

}  // namespace trestle
