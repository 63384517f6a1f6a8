// From the raw columns of a batch to the tensors that layers see.
#pragma once

#include "graph/share.h"
#include "model/network.h"

namespace trestle {

/// How a batch arrives: a column for each input, then for each label.
struct BatchType {
  int64_t size = 0;
  std::vector<Column> columns;
  /// Set if the ranks divide the batch and train on it together.
  std::optional<Share> share;

  /// How many samples arrive here.
  int64_t held() const { return share ? share->held() : size; }
};

/// Differs between batches that need different plans.
std::string planKey(const BatchType& batch);

/// Each adds placeholders for its columns to the program, and returns them as f32 in their fields' shapes.
/// The inputs come first, and have their transforms applied. `firstSample` is as in a Trace.
Tensors receiveInputs(Program& program, const Network& network, const BatchType& batch, bool training,
                      const Tensor& firstSample = {});
Tensors receiveLabels(Program& program, const Network& network, const BatchType& batch);

}  // namespace trestle
