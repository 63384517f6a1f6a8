#pragma once

#include "graph/op.h"

namespace trestle {

/// Core. Both inputs and the output have one float dtype and one rank; sums are in its compute type.
extern const Op matmulOp;

/// [..., M, K] x [..., K, N] -> [..., M, N]. The leading axes broadcast. As in NumPy, a vector is a row on
/// the left and a column on the right, and that axis is not in the result.
Tensor matmul(const Tensor& a, const Tensor& b);
/// Of two vectors of one length.
Tensor dot(const Tensor& a, const Tensor& b);

}  // namespace trestle
