#pragma once

#include <unordered_map>

#include "data/pattern.h"
#include "data/tokenizer.h"

namespace trestle {

/// Learns a tokenizer. It holds the distinct words of the text, whose order makes no difference.
class TokenizerTrainer {
 public:
  /// `size` counts the 256 bytes, which come first, and the special tokens, which come last: the three of
  /// tokenizer.h and then `moreSpecials`. With no `pattern`, words are letters with one mark or space before
  /// them, single digits, runs of marks, and runs of spaces.
  explicit TokenizerTrainer(int64_t size, const std::vector<std::string>& moreSpecials = {},
                            const std::string& pattern = "");

  /// Throws InputError unless it is UTF-8.
  void add(std::string_view text);
  /// Joins the most frequent pair of tokens, or of equal ones that with the lowest ids, over and over. The
  /// result is smaller than asked for if no pair is left that comes twice.
  Tokenizer train() const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  int64_t size_;
  TokenizerSpec start_;
  Pattern pattern_;
  std::unordered_map<std::string, int64_t, Hash, std::equal_to<>> counts_;
  int64_t distinctBytes_ = 0;
};

}  // namespace trestle
