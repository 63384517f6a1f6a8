// Running sums.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Attributes: `axis`, which is longer than 1, and `reverse`. Input and output are both f32, f64, f16, bf16
/// or i64.
extern const Op cumsumOp;

/// y[i] = x[0] + ... + x[i] along the axis, or x[i] + ... + x[last] in reverse. Integers and bools give i64.
/// Narrow floats are summed in f32.
Tensor cumsum(const Tensor& x, int axis, bool reverse = false);

}  // namespace trestle
