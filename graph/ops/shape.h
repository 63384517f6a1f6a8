// Ops that only rearrange. The planner turns them into strides and copies, so no engine has a kernel for
// them. On a tensor that has values all but concat and stack give a view, which shares its memory.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Attribute: `axis`.
extern const Op concatOp;
/// Attributes: `axis`, `start` and `step`.
extern const Op sliceOp;

/// The same elements in row-major order. One size may be -1. It copies if the strides allow no view.
Tensor reshape(const Tensor& x, const Dims& shape);
/// Axis i of the result is axis axes[i] of x.
Tensor permute(const Tensor& x, const Dims& axes);
/// Swaps the last two axes.
Tensor transpose(const Tensor& x);
Tensor transpose(const Tensor& x, int axis, int other);
/// Without one axis of size 1, or without all of them.
Tensor squeeze(const Tensor& x, int axis);
Tensor squeeze(const Tensor& x);
/// With a new axis of size 1, which is number `axis` of the result.
Tensor unsqueeze(const Tensor& x, int axis);
/// Broadcasts. A size of -1 stays as it is.
Tensor expand(const Tensor& x, const Dims& shape);
Tensor flip(const Tensor& x, int axis);
/// Every `step`th element from `start` up to, but not including, `stop`.
Tensor slice(const Tensor& x, int axis, int64_t start, int64_t stop, int64_t step = 1);
Tensor concat(const Tensors& parts, int axis = 0);
/// Consecutive slices of these sizes. Recorded, their gradients are joined instead of added up.
Tensors split(const Tensor& x, const Dims& sizes, int axis);
/// Along a new axis.
Tensor stack(const Tensors& parts, int axis = 0);

/// The axis counted from the front; throws in the name of `op` if x has no such axis.
int checkAxis(std::string_view op, const Tensor& x, int64_t axis);

}  // namespace trestle
