// The heart of BPE: joins the tokens of one word.
#pragma once

#include "formats/tokenizer_json.h"

namespace trestle {

constexpr uint64_t pairKey(TokenId left, TokenId right) {
  return (static_cast<uint64_t>(left) << 32U) | static_cast<uint32_t>(right);
}

/// A token in a list that shrinks. One that has joined its left neighbour has the id `none`.
struct Symbol {
  static constexpr int32_t none = -1;

  TokenId id;
  int32_t previous;
  int32_t next;
};

/// Makes symbol `at` and the next one into a single token.
void joinSymbols(std::vector<Symbol>& symbols, int32_t at, TokenId result);

class Merges {
 public:
  /// Kept between words, so that they allocate nothing.
  struct Scratch {
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;
  };

  explicit Merges(std::vector<TokenizerSpec::Merge> merges);

  /// Joins the ids from `first` on: the earliest merge first, and of equal ones the leftmost.
  void apply(std::vector<TokenId>& ids, size_t first, Scratch& scratch) const;

 private:
  struct Slot {
    TokenId left = Symbol::none;
    TokenId right = Symbol::none;
    int32_t rank = Symbol::none;
  };

  /// The pair's slot, or the empty one where it would go.
  size_t slotOf(TokenId left, TokenId right) const;

  std::vector<TokenizerSpec::Merge> merges_;
  std::vector<Slot> slots_;
};

}  // namespace trestle
