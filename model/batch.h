// From the raw columns of a batch to the tensors that layers see.
#pragma once

#include "model/network.h"

namespace trestle {

/// How a batch arrives: a column for each input, then for each label.
struct BatchType {
  int64_t size = 0;
  std::vector<Column> columns;
};

/// Differs between batches that need different plans.
std::string planKey(const BatchType& batch);

/// Each adds placeholders for its columns to the program, and returns them as f32 in their fields' shapes.
/// The inputs come first, and have their transforms applied. `firstSample` is as in a Trace.
Tensors receiveInputs(Program& program, const Network& network, const BatchType& batch, bool training,
                      const Tensor& firstSample = {});
Tensors receiveLabels(Program& program, const Network& network, const BatchType& batch);

}  // namespace trestle
