#include "data/merges.h"

#include <algorithm>
#include <bit>

#include "data/hash.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr size_t wordLimit = size_t{1} << 26;

}  // namespace

void joinSymbols(std::vector<Symbol>& symbols, int32_t at, TokenId result) {
  Symbol& right = symbols[symbols[at].next];
  right.id = Symbol::none;
  symbols[at].id = result;
  symbols[at].next = right.next;
  if (right.next != Symbol::none) symbols[right.next].previous = at;
}

Merges::Merges(std::vector<TokenizerSpec::Merge> merges)
    : merges_(std::move(merges)), slots_(std::bit_ceil((2 * merges_.size()) + 1)) {
  for (int32_t rank = 0; const auto& [left, right, result] : merges_)
    slots_[slotOf(left, right)] = {left, right, rank++};
}

size_t Merges::slotOf(TokenId left, TokenId right) const {
  for (size_t at = randomBits(pairKey(left, right), 0);; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.rank == Symbol::none || (slot.left == left && slot.right == right)) return at;
  }
}

void Merges::apply(std::vector<TokenId>& ids, size_t first, Scratch& scratch) const {
  if (merges_.empty() || ids.size() - first < 2) return;
  if (ids.size() - first > wordLimit)
    throw InputError("a word is longer than the limit of {} MiB", wordLimit >> 20U);
  // Indentation is long, and often has nothing to join.
  const auto run = ids.end() - static_cast<int64_t>(ids.size() - first - 1);
  if (std::equal(run + 1, ids.end(), run) && slots_[slotOf(run[-1], run[0])].rank == Symbol::none &&
      slots_[slotOf(run[0], run[0])].rank == Symbol::none)
    return;
  std::vector<Symbol>& symbols = scratch.symbols;
  symbols.clear();
  for (int32_t at = 0; first + at < ids.size(); ++at) symbols.push_back({ids[first + at], at - 1, at + 1});
  symbols.back().next = Symbol::none;

  // Each entry is a rank and a place. Those that other merges have overtaken are dropped as they come up.
  std::vector<uint64_t>& queue = scratch.queue;
  const auto offer = [&](int32_t at) {
    if (at == Symbol::none || symbols[at].next == Symbol::none) return;
    const int32_t rank = slots_[slotOf(symbols[at].id, symbols[symbols[at].next].id)].rank;
    if (rank == Symbol::none) return;
    queue.push_back(pairKey(rank, at));
    std::ranges::push_heap(queue, std::greater());
  };
  for (int32_t at = 0; at < std::ssize(symbols); ++at) offer(at);
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const TokenizerSpec::Merge& merge = merges_[queue.back() >> 32U];
    const auto at = static_cast<int32_t>(queue.back());
    queue.pop_back();
    const Symbol& left = symbols[at];
    if (left.id != merge.left || left.next == Symbol::none || symbols[left.next].id != merge.right) continue;
    joinSymbols(symbols, at, merge.result);
    offer(left.previous);
    offer(at);
  }
  ids.resize(first);
  for (int32_t at = 0; at != Symbol::none; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace trestle
