#pragma once

#include "graph/op.h"
#include "graph/ops/window.h"

namespace trestle {

// All three carry a Window's attributes, and their operands share one float dtype.
/// (x, filter) -> y.
extern const Op conv2dOp;
/// (dy, filter) -> dx. Attribute `image` is the shape of x.
extern const Op conv2dGradInputOp;
/// (x, dy) -> dfilter.
extern const Op conv2dGradFilterOp;

/// Cross-correlation: [B, C, H, W] with [F, C, KH, KW] -> [B, F, OH, OW].
Tensor conv2d(const Tensor& x, const Tensor& filter, const Window& window);
/// Its transpose: pixel i and tap r add to pixel i * stride + r * dilation - padBefore. The shapes are as
/// above.
Tensor conv2dTranspose(const Tensor& x, const Tensor& filter, const Window& window);

}  // namespace trestle
