// How a nest's work is shared out among threads.
#pragma once

#include "contexts/codegen/nest.h"

namespace trestle::codegen {

struct Tiling {
  /// A thread works on boxes of this size, which divides the nest's shape. Within one, an element that is
  /// needed twice is loaded once, and neighbours in memory move as vectors.
  Dims tile;
  /// A block has `rows` tiles of the kept axes, and `lanes` threads for each. Both are powers of two.
  int rows = 1;
  int lanes = 1;
  /// Whether neighbouring threads have neighbouring rows, or share a row.
  bool rowsAdjacent = false;
  /// How many tiles a thread loads before it uses any.
  int repeats = 1;
  /// How many blocks share a row. The last of them to finish combines their results.
  int64_t splits = 1;
  /// If not 0, a block takes this many tiles of a row in one stretch, rather than taking turns with the
  /// others.
  int64_t stretch = 0;
  /// Whether the blocks start at the end of memory, which the kernel before is likeliest to have left in
  /// cache.
  bool backwards = false;

  int threads() const { return rows * lanes; }
  int64_t rowBlocks(const Nest& nest) const { return divideUp(nest.count(false, tile), rows); }
  /// How often a thread goes round in one pass. If just once, the row stays in registers between passes.
  int64_t rounds(const Nest& nest) const {
    return divideUp(nest.count(true, tile), splits * lanes * repeats);
  }
};

constexpr int mapThreads = 256;

/// For a nest with no reductions, in a launch of `elements` in all. Its threads depend only on the target.
Tiling tileMap(const Nest& nest, int64_t elements, const Target& target);
/// For a nest whose time goes into moving memory.
Tiling tileLoop(const Nest& nest, const Target& target);
/// For a sum of products of inputs 0 and 1, with the reduced axes first. Each `boldness` up from 0 doubles
/// the results per thread, which saves loads and leaves fewer threads.
Tiling tileProduct(const Nest& nest, const Target& target, int boldness);

/// The most terms that a lone thread adds up. Longer sums lose too many bits.
constexpr int64_t longestSum = int64_t{1} << 14;
/// What those three give for a target whose blocks have one thread.
Tiling tileSerialLoop(const Nest& nest, const Target& target);
Tiling tileSerialProduct(const Nest& nest, const Target& target);

/// Whether the nest needs several passes over rows so few and long that most of the device would be idle,
/// or that a lone thread would have too much to add up.
bool isStarved(const Nest& nest, const Tiling& tiling, const Target& target);

}  // namespace trestle::codegen
