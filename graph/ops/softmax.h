// Softmax and its loss, over the last axis. Both subtract the row's maximum first, so nothing overflows.
#pragma once

#include "graph/op.h"

namespace trestle {

/// x -> y.
extern const Op softmaxOp;
/// (logits, targets) -> (loss per row, probabilities), both in the compute type.
extern const Op crossEntropyOp;

Tensor softmax(const Tensor& x);
/// -sum(targets * log(softmax(logits))) for each row; the last axis stays, with size 1.
Tensor crossEntropy(const Tensor& logits, const Tensor& targets);

}  // namespace trestle
