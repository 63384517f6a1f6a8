// Small launches are bound by latency, so they get as many threads as they have work for. Large ones are
// bound by memory, so each thread gets 16-byte vectors and several loads in flight.
#include "contexts/codegen/tiling.h"

#include <bit>

namespace trestle::codegen {
namespace {

int64_t powerAbove(int64_t n) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(n)); }
int64_t powerBelow(int64_t n) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(n, 1)));
}

/// The largest divisor of `size` up to `limit`, unless a power of two is nearly as large.
int64_t divisorOf(int64_t size, int64_t limit) {
  int64_t divisor = std::clamp<int64_t>(limit, 1, size);
  while (size % divisor != 0) --divisor;
  const int64_t power = std::min(size & -size, powerBelow(limit));
  return power >= 4 && divisor < size ? power : divisor;
}

/// Whether the operand has an element for nearly every point of the nest.
bool isLarge(const Nest& nest, const Access& access) {
  int64_t elements = 1;
  for (int axis = 0; axis < nest.shape.size(); ++axis)
    elements *= access.variesAlong(axis) ? nest.shape[axis] : 1;
  return elements * 2 > nest.shape.count();
}

/// Whether an input is neither large nor a single value, as one per channel is.
bool hasBroadcast(const Nest& nest) {
  return std::ranges::any_of(nest.inputs, [&](const Access& input) {
    return !isLarge(nest, input) && input.variesAlong(nest.shape.size() - 1);
  });
}

std::vector<const Access*> largeOperands(const Nest& nest) {
  std::vector<const Access*> large;
  for (const std::vector<Access>* accesses : {&nest.inputs, &nest.outputs}) {
    for (const Access& access : *accesses) {
      if (isLarge(nest, access)) large.push_back(&access);
    }
  }
  return large;
}

/// A vector along the last axis, and another along the axis of any operand that is laid out differently.
Dims vectorTile(const Nest& nest, int64_t elements, const Target& target) {
  const std::vector<const Access*> large = largeOperands(nest);
  int64_t widest = 2;
  for (const Access* access : large) widest = std::max(widest, byteSize(access->dtype, 1));
  const int64_t spare = powerBelow(elements / (int64_t{target.processors} * 128));
  const auto widthOn = [&](int axis, int64_t limit) {
    return std::min({16 / widest, nest.shape[axis] & -nest.shape[axis], std::max<int64_t>(limit, 1)});
  };
  Dims tile = Dims::filled(nest.shape.size(), 1);
  // Stores with gaps cannot be vectors, and touch the fewest lines if neighbouring threads make them.
  const bool scatters = std::ranges::any_of(nest.outputs, [](const Access& output) {
    return output.strides[-1] > 1 && !output.strides.contains(1);
  });
  tile[-1] = widthOn(-1, scatters ? 1 : spare);
  for (const Access* access : large) {
    const auto axis = static_cast<int>(std::ranges::find(access->strides, 1) - access->strides.begin());
    if (axis < tile.size() - 1) return tile.with(axis, widthOn(axis, spare / tile[-1] / 4));
  }
  return tile;
}

/// Enough for several loads in flight in each thread, and to spread the cost of those that are broadcast.
int64_t repeatsFor(const Nest& nest, const Dims& tile) {
  // A power takes longer than a load, and so many instructions that more copies would not stay in the cache.
  if (tile.count() > 4 && std::ranges::count(nest.body.code, Prim::pow, &Instr::prim) > 0) return 1;
  const auto large =
      std::ranges::count_if(nest.inputs, [&](const Access& input) { return isLarge(nest, input); });
  const int64_t loads = std::max<int64_t>(large, 1) * tile.count() / tile[-1];
  return std::clamp<int64_t>(powerBelow((hasBroadcast(nest) ? 20 : 8) / loads), 1, 4);
}

/// Grows the tile over the reduced axes, from the innermost, to at most `budget` points.
void tileReducedAxes(const Nest& nest, int64_t budget, Dims& tile) {
  for (int axis = tile.size() - 1; axis >= 0; --axis) {
    if (nest.reduced[axis] == 0) continue;
    tile[axis] = divisorOf(nest.shape[axis], budget);
    if (tile[axis] < nest.shape[axis]) return;
    budget /= tile[axis];
  }
}

/// Fills the block with rows, but leaves blocks for every processor if it can.
void chooseRows(const Nest& nest, const Target& target, int64_t fewest, Tiling& tiling) {
  const int64_t rows = nest.count(false, tiling.tile);
  const int64_t wanted = std::min<int64_t>(256 / tiling.lanes, powerBelow(rows / target.processors));
  tiling.rows = static_cast<int>(std::max<int64_t>({wanted, fewest, target.warp / tiling.lanes, 1}));
}

/// Combining blocks costs about as much as a few rounds, so short rows are not split.
void chooseSplits(const Nest& nest, int64_t blocksWanted, int64_t fewestRounds, Tiling& tiling) {
  const int64_t rounds = tiling.rounds(nest);
  if (nest.passes() > 1 || rounds < fewestRounds) return;
  const int64_t splits = std::clamp<int64_t>(blocksWanted / tiling.rowBlocks(nest), 1, rounds);
  tiling.splits = divideUp(rounds, divideUp(rounds, splits));
}

/// What is broadcast takes registers. Smaller blocks, and fewer repeats if there are many waves of them,
/// keep enough threads resident.
Tiling tileLoneMap(const Nest& nest, const Target& target) {
  Tiling tiling = tileMap(nest, nest.shape.count(), target);
  if (!hasBroadcast(nest)) return tiling;
  const bool manyWaves = tiling.splits > int64_t{target.processors} * 6;
  if (manyWaves && largeOperands(nest).size() > 2) tiling.repeats = std::min(tiling.repeats, 2);
  tiling.lanes /= 2;
  tiling.splits = 1;
  tiling.splits = tiling.rounds(nest);
  return tiling;
}

}  // namespace

Tiling tileMap(const Nest& nest, int64_t elements, const Target& target) {
  if (target.threads == 1) return tileSerialLoop(nest, target);
  Tiling tiling{.tile = vectorTile(nest, elements, target), .lanes = mapThreads, .backwards = true};
  const int64_t spare =
      elements / tiling.tile.count() / (int64_t{target.processors} * (hasBroadcast(nest) ? 224 : 512));
  tiling.repeats = static_cast<int>(std::min(repeatsFor(nest, tiling.tile), powerBelow(spare)));
  tiling.splits = tiling.rounds(nest);
  return tiling;
}

Tiling tileLoop(const Nest& nest, const Target& target) {
  if (target.threads == 1) return tileSerialLoop(nest, target);
  if (!nest.reduced.contains(0) && std::ranges::max(nest.stages()) == 0) return tileLoneMap(nest, target);
  Tiling tiling{.tile = vectorTile(nest, nest.shape.count(), target), .rowsAdjacent = nest.reduced[-1] == 0};
  constexpr int64_t shortRow = 9;
  if (tiling.rowsAdjacent && nest.count(true) <= shortRow) tileReducedAxes(nest, shortRow, tiling.tile);
  // Threads that shared a row this short would have too few bytes in flight each.
  const int64_t busy = int64_t{target.processors} * 512;
  if (nest.count(true) <= 16 && nest.count(false) >= 4 * busy) tileReducedAxes(nest, 16, tiling.tile);
  // A few columns that do not divide a warp would leave threads idle, so each thread takes them all.
  constexpr int64_t huge = 1 << 26;
  if (tiling.rowsAdjacent && nest.shape.count() >= huge && nest.count(false) <= 16 &&
      !std::has_single_bit<uint64_t>(nest.count(false)))
    tiling.tile[-1] = nest.shape[-1];
  const int64_t rows = nest.count(false, tiling.tile);
  const int64_t length = nest.count(true, tiling.tile);
  const int64_t repeats = repeatsFor(nest, tiling.tile);

  // Memory gives long stretches of each row faster than single lines, and here splitting costs next to
  // nothing.
  if (tiling.rowsAdjacent && nest.passes() == 1 && nest.shape.count() >= huge && rows >= 256 &&
      length >= 1024) {
    tiling.rows = 32;
    tiling.lanes = 8;
    tiling.repeats = static_cast<int>(repeats);
    chooseSplits(nest, int64_t{target.processors} * 4, 4, tiling);
    return tiling;
  }

  // Neighbouring threads should cover whole lines of memory. A lone operand is quick to read, and half lines
  // leave half as many totals for the last block.
  const bool light = largeOperands(nest).size() < 2;
  const int64_t fewestRows =
      tiling.rowsAdjacent ? std::min<int64_t>(powerAbove(rows), light && tiling.tile[-1] > 2 ? 4 : 8) : 1;
  int64_t lanes = std::min(powerAbove(divideUp(busy, rows)), powerAbove(length));
  if (!tiling.rowsAdjacent)
    lanes =
        std::max({lanes, powerAbove(divideUp(length, repeats)), std::min<int64_t>(powerAbove(length), 4)});
  tiling.lanes = static_cast<int>(std::min(lanes, std::min(target.threads, 512) / fewestRows));
  tiling.repeats = static_cast<int>(std::min(repeats, divideUp(length, tiling.lanes)));
  chooseRows(nest, target, fewestRows, tiling);
  // Smaller blocks, if there would be too few of them even at one round each.
  if (tiling.rounds(nest) >= 4 && tiling.rounds(nest) * tiling.rowBlocks(nest) * 2 <= target.processors &&
      nest.passes() == 1)
    tiling.lanes /= 2;
  const int64_t blocksEach =
      int64_t{light ? 2 : 1} * (light && tiling.rowsAdjacent && nest.shape.count() >= huge ? 2 : 1);
  chooseSplits(nest, target.processors * blocksEach, 4, tiling);
  return tiling;
}

Tiling tileProduct(const Nest& nest, const Target& target, int boldness) {
  if (target.threads == 1) return tileSerialProduct(nest, target);
  const int64_t busy = int64_t{target.processors} * 256;
  const int64_t largest = (boldness > 2 ? 320 : 128) / byteSize(computeType(nest.inputs[0].dtype), 1);
  const int64_t area = std::min(powerBelow((nest.shape.count() << boldness) / (busy * 32)), largest);

  // One side of the tile reuses each operand.
  Tiling tiling{.tile = Dims::filled(nest.shape.size(), 1), .rowsAdjacent = true};
  const int last = nest.shape.size() - 1;
  if (nest.reduced[last] == 0) tiling.tile[last] = divisorOf(nest.shape[last], std::min<int64_t>(area, 8));
  // In a depthwise convolution both vary along the last axis. The second is reused, and the windows overlap.
  const Access& reused =
      nest.inputs[nest.inputs[1].variesAlong(last) || !nest.inputs[0].variesAlong(last) ? 1 : 0];
  for (int axis = last - 1; axis >= 0 && nest.reduced[axis] == 0; --axis) {
    if (reused.variesAlong(axis)) continue;
    tiling.tile[axis] = divisorOf(nest.shape[axis], std::min<int64_t>(area / tiling.tile.count(), 8));
  }

  const int64_t rows = nest.count(false, tiling.tile);
  const int64_t sharers = divideUp(busy, rows);
  tileReducedAxes(
      nest,
      std::clamp<int64_t>(nest.count(true) / sharers, 4,
                          std::min<int64_t>(32, (boldness > 3 ? 768 : 384) / tiling.tile.count())),
      tiling.tile);
  const int64_t length = nest.count(true, tiling.tile);
  const int64_t fewestRows = std::min<int64_t>(powerAbove(rows), 4);
  tiling.lanes = static_cast<int>(std::min({powerAbove(sharers), powerAbove(length), 256 / fewestRows}));
  tiling.repeats = static_cast<int>(std::clamp<int64_t>(
      std::min(16 * nest.count(true, tiling.tile) / nest.count(true), 128 / tiling.tile.count()), 1,
      divideUp(length, tiling.lanes)));
  chooseRows(nest, target, fewestRows, tiling);
  chooseSplits(nest, int64_t{target.processors} * 2, 3, tiling);
  return tiling;
}

bool isStarved(const Nest& nest, const Tiling& tiling, const Target& target) {
  if (target.threads == 1 && nest.passes() > 1 && nest.count(true) > longestSum) return true;
  return nest.passes() > 1 && tiling.rounds(nest) > 2 && tiling.rowBlocks(nest) * 2 < target.processors;
}

}  // namespace trestle::codegen
