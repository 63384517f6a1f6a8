// How a loop's domain is cut into tiles, and in what order they are visited.
#pragma once

#include "contexts/cpu/loop/primitives.h"
#include "engine/loop.h"

namespace trestle::cpu {

/// A set of a loop's axes, a bit for each.
using AxisSet = unsigned;
/// The axes along which something with these strides varies.
AxisSet axesOf(const Dims& strides);

/// A tile takes the innermost axes whole and part of one more, so the shorter tile at the end of that axis is
/// a prefix of a full one. Tiles are visited in sweeps; what a sweep does not change is computed before it.
struct Tiling {
  explicit Tiling(const Loop& loop);

  /// A tile's elements in a tensor with these strides.
  Runs runsOf(const Dims& strides) const;
  /// The length of the tile that starts at this index.
  int64_t lengthAt(const Dims& origin) const {
    return std::min(length, (shape[cutAxis] - origin[cutAxis]) * cutPitch);
  }
  /// Moves `origin` to tile `number` among those along `axes`.
  void seek(Dims& origin, const Dims& axes, int64_t number) const;
  void advance(Dims& origin, const Dims& axes) const {
    for (int i = axes.size() - 1; i >= 0; --i) {
      const int64_t axis = axes[i];
      origin[axis] += extents[axis];
      if (origin[axis] < shape[axis]) return;
      origin[axis] = 0;
    }
  }

  Dims shape;
  /// A full tile's shape and length.
  Dims extents;
  int64_t length = 1;
  /// The tile's outermost axis, and how many elements it has for each step along that.
  int cutAxis = 0;
  int64_t cutPitch = 1;

  /// The axes with several tiles, outermost first: those that lead from sweep to sweep, and those of a sweep.
  Dims outerAxes;
  Dims sweptAxes;
  int64_t sweeps = 1;
  int64_t sweepLength = 1;
  /// Whether a sweep runs along the loop's rows, accumulating. Otherwise each row lies within one tile.
  bool accumulates = false;

  /// To a reduction a tile is a matrix of this width, and it combines either its rows or its columns.
  int64_t width = 1;
  bool reducesAlongWidth = false;

  /// Whether the loop has very few sweeps and operands. The processor fetches ahead of that by itself.
  bool isLight = false;
  /// Whether a reduction keeps one block of running totals, and not a tile of them.
  bool condenses = false;
  /// If all that it does for each element is to reduce a float input down its columns, perhaps times an input
  /// that is flat along the rows: their instructions. A tile is then one row, and a Descent takes many at
  /// once.
  std::vector<int> descends;
  /// Whether a tile's results, and what follows from them, have one element for each row and not a full tile.
  bool compacts = false;
  /// Whether transposed inputs are gathered for several tiles at once.
  bool hasPanels = false;

  int64_t totals() const { return condenses ? blockLength : length; }
};

}  // namespace trestle::cpu
