// The transforms of Winograd's F(4x4, 3x3), or of F(4, 3) along a row. Each turns a square of vectors into
// another, for `count` lanes.
#pragma once

#include "contexts/cpu/product/microkernel.h"

namespace trestle::cpu {

/// A tile has this many results along each side, and comes from this many pixels.
constexpr int tileSide = 4;
constexpr int patchSide = 6;

/// Where a square's elements lie, in floats from a base.
struct Square {
  int64_t corner;
  int64_t rowPitch;
  int64_t pitch;
  /// Bit row * patchSide + column is set for the elements that exist. The others count as 0.
  uint64_t present = ~uint64_t{0};
};

struct Transforms {
  /// `count` is a multiple of the vector length. The planes are `pitch` apart.
  using Into = void (*)(float* planes, int64_t pitch, const float* base, const Square& square, int64_t count);
  using OutOf = void (*)(float* base, const Square& square, const float* planes, int64_t pitch, int64_t count,
                         const Finish& finish);

  /// result(filter(g) * image(x)) is the correlation of x with g.
  Into image;
  Into filter;
  OutOf result;
  /// The transposes of `result` and `filter`.
  Into resultGradient;
  OutOf filterGradient;

  /// The heights of a tile and a patch. For a filter of one row, the squares have only their first row.
  int tileRows;
  int patchRows;
};

/// The best that this processor runs, for a filter of 1 or 3 rows.
const Transforms& transforms(int64_t filterRows);

}  // namespace trestle::cpu
