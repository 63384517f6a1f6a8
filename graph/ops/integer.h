// Ops on 8-bit codes, which the planner makes of float ops between quantize_linear and dequantize_linear.
#pragma once

#include "graph/op.h"

namespace trestle {

/// A convolution of codes, or with a window of one pixel a matrix product, and all that usually follows it:
///
///     y = sum of (x - xZero) * (filter - filterZero), times scale, plus shift
///     y = round(clamp(y, innerLow, innerHigh)) * innerScale + innerShift    if `rounds`
///     y = y + addend * addendScale                                          if there is an addend
///     y = clamp(y, low, high), rounded if the result is u8
///
/// Attributes: a Window's, `groups`, `rounds`, and `dtype`, which is f32 or u8. Padding counts as xZero.
extern const Op integerConv2dOp;

struct IntegerConv2d {
  enum Input : uint8_t {
    x,       ///< u8.
    filter,  ///< i8 or u8.
    // f32 [1, F, 1, 1].
    filterZero,
    scale,
    shift,
    /// f32 [numberCount].
    numbers,
    /// Optional: f32 or u8, of the result's shape.
    addend,
  };
  enum Number : uint8_t {
    xZero,
    innerLow,
    innerHigh,
    innerScale,
    innerShift,
    addendScale,
    low,
    high,
    numberCount
  };
};

/// As max_pool, for i8 or u8, and with no taps.
extern const Op integerMaxPoolOp;

}  // namespace trestle
