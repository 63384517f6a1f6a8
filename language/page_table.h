// Which pages of the cache each sequence has.
#pragma once

#include <array>
#include <list>
#include <map>
#include <span>

#include "formats/tokenizer_json.h"

namespace trestle {

/// With sharing, a full page is known by its tokens and the page before it. Sequences that start alike then
/// hold the same pages, and a page that none holds keeps its rows until its room is needed.
class PageTable {
 public:
  static constexpr int64_t pageRows = 16;

  /// There are `slots` * `pagesPerSlot` pages, so a slot can always get its own.
  PageTable(int64_t slots, int64_t pagesPerSlot, bool shares);

  /// Gives the slot the known pages that its tokens start with, and returns how many rows they hold. The last
  /// token is never among those: its row is still to be written.
  int64_t start(int64_t slot, std::span<const TokenId> tokens);
  /// Gives the slot pages for that many rows in all.
  void reserve(int64_t slot, int64_t rows);
  /// Says that the rows of all but the last of the slot's tokens are written, and will not be again.
  void settle(int64_t slot, std::span<const TokenId> tokens);
  void release(int64_t slot);

  std::span<const int64_t> pagesOf(int64_t slot) const { return slots_[slot].pages; }

 private:
  /// The page before, or -1, and the tokens.
  using Key = std::pair<int64_t, std::array<TokenId, pageRows>>;
  struct Page {
    int64_t holders = 0;
    std::optional<Key> key;
    /// While nothing holds it.
    std::list<int64_t>::iterator idle;
  };
  struct Slot {
    std::vector<int64_t> pages;
    /// So many of the first have keys.
    int64_t settled = 0;
  };

  /// That of the slot's first page that has none, if the tokens fill it and go on.
  std::optional<Key> nextKey(const Slot& slot, std::span<const TokenId> tokens) const;
  int64_t hold(int64_t page);
  void drop(int64_t page);

  bool shares_;
  std::vector<Slot> slots_;
  std::vector<Page> pages_;
  std::map<Key, int64_t> known_;
  /// The first is taken next. A page comes before the one that its key names, so no key outlives that.
  std::list<int64_t> idle_;
};

}  // namespace trestle
