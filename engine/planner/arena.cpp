#include "engine/planner/arena.h"

#include <set>

#include "engine/planner/loops.h"
#include "graph/ops/collective.h"

namespace trestle {
namespace {

/// Reusing a buffer makes its next writer wait for its last reader. A context that overlaps launches keeps a
/// buffer this many tasks longer, so that an update or a weight's gradient does not hold up the backward
/// pass. Tasks on large buffers fill the device anyway.
int overlapSlack(int64_t bytes) {
  if (bytes <= int64_t{64} << 10) return 256;
  if (bytes >= int64_t{256} << 20) return 0;
  return bytes < int64_t{4} << 20 ? 8 : 2;
}

struct Block {
  int buffer;
  int64_t bytes;
  int first;
  int last;
  int64_t offset = 0;
};

/// Largest first, each at the lowest offset that is free throughout its life.
int64_t pack(std::vector<Block>& blocks) {
  std::ranges::stable_sort(blocks, std::greater(), &Block::bytes);
  std::vector<Block> placed;  // By offset.
  int64_t size = 0;
  for (Block& block : blocks) {
    for (const Block& other : placed) {
      if (other.offset >= block.offset + block.bytes) break;
      if (other.first <= block.last && block.first <= other.last)
        block.offset = std::max(block.offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block.offset, {}, &Block::offset), block);
    size = std::max(size, block.offset + block.bytes);
  }
  return size;
}

/// Drops each dependency that another already implies.
std::vector<std::vector<int>> withoutImplied(const std::vector<std::set<int, std::greater<>>>& all) {
  constexpr size_t wordBits = 64;
  std::vector<std::vector<uint64_t>> ancestors;
  std::vector<std::vector<int>> direct(all.size());
  for (size_t task = 0; task < all.size(); ++task) {
    std::vector<uint64_t> own((task / wordBits) + 1);
    for (const int earlier : all[task]) {
      const uint64_t bit = uint64_t{1} << (earlier % wordBits);
      if ((own[earlier / wordBits] & bit) != 0) continue;
      direct[task].push_back(earlier);
      own[earlier / wordBits] |= bit;
      std::ranges::transform(ancestors[earlier], own, own.begin(), std::bit_or());
    }
    ancestors.push_back(std::move(own));
  }
  return direct;
}

}  // namespace

int64_t aligned(int64_t bytes) { return roundUp(bytes, bufferAlignment); }

ArenaLayout packArenas(const Schedule& schedule, int64_t guardBytes) {
  const Uses uses(schedule);
  std::map<Context*, std::vector<Block>> blocks;
  for (int id = 0; id < std::ssize(schedule.buffers); ++id) {
    const Buffer& buffer = schedule.buffers[id];
    if (!buffer.isTemporary() || uses.writers[id].empty()) continue;
    Block block{id, aligned(buffer.bytes + guardBytes), uses.writers[id].front(), uses.writers[id].back()};
    if (!uses.readers[id].empty()) block.last = uses.readers[id].back();
    if (buffer.context->isConcurrent()) block.last += overlapSlack(buffer.bytes);
    if (guardBytes > 0) block.last = INT32_MAX;
    blocks[buffer.context].push_back(block);
  }
  ArenaLayout layout{std::vector<int64_t>(schedule.buffers.size(), -1)};
  for (auto& [context, own] : blocks) {
    layout.sizes[context] = aligned(guardBytes) + pack(own);
    for (const Block& block : own) layout.offsets[block.buffer] = aligned(guardBytes) + block.offset;
  }
  return layout;
}

std::vector<std::vector<int>> findDependencies(const Schedule& schedule, const ArenaLayout& layout) {
  const Uses uses(schedule);
  std::vector<std::set<int, std::greater<>>> all(schedule.tasks.size());
  const auto order = [&](const std::vector<int>& before, const std::vector<int>& after) {
    for (const int later : after) {
      for (const int earlier : before) {
        if (earlier < later && later < std::ssize(all)) all[later].insert(earlier);
      }
    }
  };
  // Every rank must start its collectives in the same order.
  for (int task = 0, last = -1; task < std::ssize(all); ++task) {
    if (!isCollective(schedule.tasks[task].call.op)) continue;
    if (last >= 0) all[task].insert(last);
    last = task;
  }
  std::vector<size_t> packed;
  for (size_t id = 0; id < schedule.buffers.size(); ++id) {
    order(uses.writers[id], uses.readers[id]);
    order(uses.readers[id], uses.writers[id]);
    if (layout.offsets[id] >= 0) packed.push_back(id);
  }
  // A buffer waits only for those that last had its bytes, since they have waited for the ones before.
  std::ranges::stable_sort(packed, {}, [&](size_t id) { return uses.writers[id].front(); });
  std::map<const Context*, std::map<int64_t, std::optional<size_t>>> tenants;  // Each up to the next offset.
  for (const size_t id : packed) {
    auto& arena = tenants[schedule.buffers[id].context];
    arena.try_emplace(0);
    const auto cut = [&](int64_t at) {
      return arena.try_emplace(at, std::prev(arena.upper_bound(at))->second).first;
    };
    const auto first = cut(layout.offsets[id]);
    const auto last = cut(layout.offsets[id] + schedule.buffers[id].bytes);
    for (auto part = first; part != last; ++part) {
      if (const std::optional<size_t> earlier = std::exchange(part->second, id)) {
        order(uses.readers[*earlier], uses.writers[id]);
        order(uses.writers[*earlier], uses.writers[id]);
      }
    }
    if (first != last) arena.erase(std::next(first), last);
  }
  return withoutImplied(all);
}

}  // namespace trestle
