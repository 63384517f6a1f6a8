// On a CPU a block is one thread, so nothing waits at a barrier. Its tile is what the compiler keeps in
// vector registers, and it goes through memory in order.
#include "contexts/codegen/tiling.h"

namespace trestle::codegen {
namespace {

/// A nest with fewer points takes less time to run than its tiles would take to compile.
constexpr int64_t small = int64_t{1} << 14;

/// The largest power of two up to `limit` that divides the axis.
int64_t widthOf(const Nest& nest, int axis, int64_t limit) {
  return nest.shape.count() < small ? 1 : std::min(nest.shape[axis] & -nest.shape[axis], limit);
}

/// Keeps sums short, and gives every core a few blocks if the rows are long enough to pay for a second
/// launch.
void splitRows(const Nest& nest, const Target& target, Tiling& tiling) {
  const int64_t length = nest.count(true, tiling.tile);
  const int64_t forCores = std::min(int64_t{2} * target.processors / tiling.rowBlocks(nest), length / 4096);
  const int64_t splits = std::max(forCores, divideUp(nest.count(true), longestSum));
  if (splits < 2 || nest.passes() > 1) return;
  tiling.stretch = divideUp(length, splits);
  tiling.splits = divideUp(length, tiling.stretch);
}

}  // namespace

Tiling tileSerialLoop(const Nest& nest, const Target& target) {
  Tiling tiling{.tile = Dims::filled(nest.shape.size(), 1)};
  tiling.tile[-1] = widthOf(nest, -1, 16);
  if (nest.reduced.contains(0) || std::ranges::max(nest.stages()) > 0) {
    splitRows(nest, target, tiling);
  } else {
    tiling.stretch = 1024;
    tiling.splits = divideUp(nest.count(true, tiling.tile), tiling.stretch);
  }
  return tiling;
}

Tiling tileSerialProduct(const Nest& nest, const Target& target) {
  Tiling tiling{.tile = Dims::filled(nest.shape.size(), 1)};
  const int last = nest.shape.size() - 1;
  if (nest.reduced[last] == 0) tiling.tile[last] = widthOf(nest, last, 32);
  // The other side of the tile reuses the operand that varies along the first.
  const Access& reused = nest.inputs[nest.inputs[0].variesAlong(last) ? 0 : 1];
  for (int axis = last - 1; axis >= 0 && nest.reduced[axis] == 0; --axis) {
    if (!reused.variesAlong(axis)) tiling.tile[axis] = widthOf(nest, axis, 128 / tiling.tile.count());
  }
  splitRows(nest, target, tiling);
  return tiling;
}

}  // namespace trestle::codegen
