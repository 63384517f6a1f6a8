// Products of 8-bit floats, whose range is too small to do without a scale.
#pragma once

#include "graph/op.h"

namespace trestle {

/// (a, b, a's unit, b's unit) -> bf16. It has no gradient.
extern const Op scaledMatmulOp;

/// The largest finite value of f8e4m3 or f8e5m2.
constexpr double largestOf(DType dtype) { return dtype == DType::f8e4m3 ? 448 : 57344; }
constexpr bool isFp8(DType dtype) { return dtype == DType::f8e4m3 || dtype == DType::f8e5m2; }

/// x in multiples of `unit`, one f32, as an 8-bit float. What is too large becomes the largest value.
Tensor inUnits(const Tensor& x, const Tensor& unit, DType dtype);
/// As matmul, for factors of one rank that came from inUnits.
Tensor scaledMatmul(const Tensor& a, const Tensor& b, const Tensor& unitOfA, const Tensor& unitOfB);

}  // namespace trestle
