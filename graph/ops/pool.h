// Pooling over [B, C, H, W]. Padding never wins a maximum and is not counted in an average.
#pragma once

#include "graph/op.h"
#include "graph/ops/window.h"

namespace trestle {

// All carry a Window's attributes, with no dilation and less padding than the window's size.
// The gradients also have `image`, the shape of x.
/// x -> (y, tap). tap is row * KW + column of the window's first maximum, or of its first NaN:
/// u8, or i32 if the window has more than 256 taps. Where nothing reads it, the planner sets `without_taps`
/// and leaves it out.
extern const Op maxPoolOp;
/// (dy, tap) -> dx.
extern const Op maxPoolGradOp;
/// x -> y.
extern const Op averagePoolOp;
/// dy -> dx.
extern const Op averagePoolGradOp;

Tensor maxPool(const Tensor& x, const Window& window);
Tensor averagePool(const Tensor& x, const Window& window);

}  // namespace trestle
