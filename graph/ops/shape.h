// Ops that only rearrange. The planner turns them into strides and copies, so no engine has a kernel for
// them.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Attribute: `axis`.
extern const Op concatOp;
/// Attributes: `axis`, `start` and `step`.
extern const Op sliceOp;

/// The same elements in row-major order.
Tensor reshape(const Tensor& x, const Dims& shape);
/// Axis i of the result is axis axes[i] of x.
Tensor permute(const Tensor& x, const Dims& axes);
/// Swaps the last two axes.
Tensor transpose(const Tensor& x);
/// Every `step`th element from `start` up to, but not including, `stop`.
Tensor slice(const Tensor& x, int axis, int64_t start, int64_t stop, int64_t step = 1);
Tensor concat(const Tensors& parts, int axis);

/// The axis counted from the front; throws in the name of `op` if x has no such axis.
int checkAxis(std::string_view op, const Tensor& x, int64_t axis);

}  // namespace trestle
