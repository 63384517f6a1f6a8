// Reductions. Reduced axes stay, with size 1. Negative axes count from the end.
#pragma once

#include "graph/expr.h"
#include "graph/op.h"

namespace trestle {

/// Core. Attributes: `combine` (Prim::add, maximum or minimum) and `axes` (ascending, each longer than 1).
/// The output has the input's compute type.
extern const Op reduceOp;

Tensor reduce(Prim combine, const Tensor& x, const Dims& axes);
inline Tensor sum(const Tensor& x, const Dims& axes) { return reduce(Prim::add, x, axes); }
inline Tensor max(const Tensor& x, const Dims& axes) { return reduce(Prim::maximum, x, axes); }
inline Tensor min(const Tensor& x, const Dims& axes) { return reduce(Prim::minimum, x, axes); }
Tensor mean(const Tensor& x, const Dims& axes);
/// The sum of everything, with no axes left.
Tensor sumAll(const Tensor& x);
/// Undoes broadcasting: sums over the axes along which `type` would be stretched to x.
Tensor sumTo(const Tensor& x, const TensorType& type);

/// Attributes: `axis`, and `largest`: 1 for argmax, 0 for argmin.
extern const Op argExtremeOp;
/// i64: where along the axis the first NaN is, or else the first maximum or minimum.
Tensor argmax(const Tensor& x, int axis = -1);
Tensor argmin(const Tensor& x, int axis = -1);

/// How many elements go into each result.
int64_t reducedCount(const Dims& shape, const Dims& axes);

}  // namespace trestle
