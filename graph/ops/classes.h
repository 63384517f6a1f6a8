// Labels that are class ids. A negative id stands for no class.
#pragma once

#include "graph/op.h"

namespace trestle {

/// (logits, ids) -> (loss per row, the log of the row's sum of exponentials), both in the compute type.
extern const Op classEntropyOp;

/// From integers whose last axis has size 1, rows of that many floats.
Tensor oneHot(const Tensor& ids, int64_t classes, DType dtype = DType::f32);
/// The ids that `oneHot` made these recorded rows from; otherwise no tensor.
Tensor idsBehind(const Tensor& rows);
/// -log(softmax(logits)[id]) for each row, or 0 where it has no class. It keeps no probabilities for its
/// gradient.
Tensor classEntropy(const Tensor& logits, const Tensor& ids);

/// The same recorded value, in which each classEntropy of a large product with one matrix works on a few rows
/// at a time. Its gradient then needs only the logits of those rows at once, `fewest` or more of them.
Tensor classifyInChunks(const Tensor& value, int64_t fewest = int64_t{1} << 25);

}  // namespace trestle
