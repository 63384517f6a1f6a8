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
/// The same with the attribute `groups`, which is above 1.
extern const Op groupedConv2dOp;
extern const Op groupedConv2dGradInputOp;
extern const Op groupedConv2dGradFilterOp;

/// Which of the three a call to any of the six is, as an op with no groups; null for another op.
const Op* withoutGroups(const Op* op);
int64_t groupsOf(const Attrs& attrs);

/// Cross-correlation: [B, C, H, W] with [F, C / groups, KH, KW] -> [B, F, OH, OW]. Each run of F / groups
/// filters sees its own run of channels.
Tensor conv2d(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups = 1);
/// Its transpose: pixel i and tap r add to pixel i * stride + r * dilation - padBefore. The shapes are as
/// above.
Tensor conv2dTranspose(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups = 1);

}  // namespace trestle
