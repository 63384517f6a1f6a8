// Indexing along one axis with a list of positions. Each op is the other's gradient.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Core. Inputs: x and an i64 index with one axis. Attribute: `axis`.
extern const Op gatherOp;
extern const Op scatterAddOp;

/// y[..., i, ...] = x[..., index[i], ...], or 0 where the index is out of range.
Tensor gather(const Tensor& x, const Tensor& index, int axis);
/// From `size` zeros along the axis, y[..., index[i], ...] += x[..., i, ...]. Out of range is dropped.
Tensor scatterAdd(const Tensor& x, const Tensor& index, int axis, int64_t size);
/// x with y[..., index[i], ...] = values[..., i, ...]. Of repeated places the last wins; out of range is
/// dropped.
Tensor put(const Tensor& x, const Tensor& index, const Tensor& values, int axis);
/// y[a, i, b] = x[a, index[a, i, b], b], or 0 out of range. On the other axes the index broadcasts to x.
Tensor takeAlong(const Tensor& x, const Tensor& index, int axis);

}  // namespace trestle
