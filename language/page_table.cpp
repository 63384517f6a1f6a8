#include "language/page_table.h"

#include <algorithm>
#include <utility>

namespace trestle {

PageTable::PageTable(int64_t slots, int64_t pagesPerSlot, bool shares)
    : shares_(shares), slots_(slots), pages_(slots * pagesPerSlot) {
  for (int64_t page = 0; page < std::ssize(pages_); ++page)
    pages_[page].idle = idle_.insert(idle_.end(), page);
}

std::optional<PageTable::Key> PageTable::nextKey(const Slot& slot, std::span<const TokenId> tokens) const {
  if (!shares_ || (slot.settled + 1) * pageRows >= std::ssize(tokens)) return {};
  Key key{slot.settled == 0 ? -1 : slot.pages[slot.settled - 1], {}};
  std::ranges::copy(tokens.subspan(slot.settled * pageRows, pageRows), key.second.begin());
  return key;
}

int64_t PageTable::hold(int64_t page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].idle);
  return page;
}

void PageTable::drop(int64_t page) {
  Page& dropped = pages_[page];
  if (--dropped.holders == 0) dropped.idle = idle_.insert(dropped.key ? idle_.end() : idle_.begin(), page);
}

int64_t PageTable::start(int64_t slot, std::span<const TokenId> tokens) {
  release(slot);
  Slot& own = slots_[slot];
  while (const std::optional<Key> key = nextKey(own, tokens)) {
    const auto found = known_.find(*key);
    if (found == known_.end()) break;
    own.pages.push_back(hold(found->second));
    ++own.settled;
  }
  return own.settled * pageRows;
}

void PageTable::reserve(int64_t slot, int64_t rows) {
  std::vector<int64_t>& own = slots_[slot].pages;
  while (std::ssize(own) * pageRows < rows) {
    own.push_back(hold(idle_.front()));
    if (const std::optional<Key> key = std::exchange(pages_[own.back()].key, {})) known_.erase(*key);
  }
}

void PageTable::settle(int64_t slot, std::span<const TokenId> tokens) {
  Slot& own = slots_[slot];
  while (const std::optional<Key> key = nextKey(own, tokens)) {
    int64_t& page = own.pages[own.settled++];
    if (const auto [entry, isNew] = known_.emplace(*key, page); isNew) {
      pages_[page].key = key;
    } else {
      drop(std::exchange(page, hold(entry->second)));
    }
  }
}

void PageTable::release(int64_t slot) {
  const Slot old = std::exchange(slots_[slot], {});
  std::for_each(old.pages.rbegin(), old.pages.rend(), [&](int64_t page) { drop(page); });
}

}  // namespace trestle
