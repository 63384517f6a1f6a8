// Numbers as codes on a grid, as ONNX's QuantizeLinear and DequantizeLinear have them.
#pragma once

#include "graph/op.h"

namespace trestle {

/// A code stands for (code - zero) * scale. Both broadcast, and a single scale must be positive.
struct Grid {
  Tensor scale;
  Tensor zero;
};

struct Coded {
  /// The operands of a dequantize_linear; nothing for any other tensor.
  static std::optional<Coded> in(const Tensor& x);

  Tensor codes;
  Grid grid;
};

/// (x, scale, zero) -> the nearest codes, or the ends of their range. Attribute: `dtype`, i8, u8 or f8e4m3.
extern const Op quantizeLinearOp;
/// (codes, scale, zero) -> f32.
extern const Op dequantizeLinearOp;
/// (x, y) -> y, with the gradient going to x alone.
extern const Op straightThroughOp;

Tensor quantizeLinear(const Tensor& x, const Grid& grid, DType dtype);
Tensor dequantizeLinear(const Coded& coded);
Tensor straightThrough(const Tensor& x, const Tensor& y);

/// The lowest and the highest code.
std::pair<double, double> codeRange(DType dtype);
/// Keeps a scale, and products of a few, clear of zero.
constexpr double leastScale = 1e-12;
/// The finest grid that reaches from `low` to `high`, and has a code for 0.
Grid gridFor(const Tensor& low, const Tensor& high, DType dtype);
/// x rounded to the grid, in its own dtype. The gradient passes wherever x is within the grid's reach.
Tensor fakeQuantize(const Tensor& x, const Grid& grid, DType dtype);

/// What an axis of a view's input becomes; nothing unless it stays one whole axis, in order.
std::optional<int> axisAfter(const Node& view, int axis);

}  // namespace trestle
