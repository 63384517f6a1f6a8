#pragma once

#include "graph/op.h"

namespace trestle {

/// Core. Both inputs and the output have one float dtype and one rank; sums are in its compute type.
extern const Op matmulOp;

/// [..., M, K] x [..., K, N] -> [..., M, N]. The leading axes broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

}  // namespace trestle
