// Attention with any mask or bias added to its scores, as imported graphs have it.
#pragma once

#include "graph/op.h"

namespace trestle {

/// (query, key, value, bias) -> y, with the attribute `scale`.
extern const Op biasedAttentionOp;

/// softmax(scale * query x key + bias) x value, with the shapes of `attention`. The bias has four axes, and
/// broadcasts to [B, heads, Q, K]. A query whose scores are all minus infinity gives zeros.
/// The op has no gradient of its own, so say if it `trains`: it is then written out, and runs only once.
Tensor biasedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                       const Tensor& bias, bool trains = false);

/// The matrices of x [B, heads, ...] times those of their groups in w [B, groups, ...].
Tensor groupProduct(const Tensor& x, const Tensor& w);
/// Softmax, but zeros for a row of minus infinities.
Tensor attentionWeights(const Tensor& scores);

}  // namespace trestle
