#pragma once

#include <memory>

#include "graph/tensor.h"

namespace trestle {

/// Gives a variable a new value. All updates take effect together, after everything has been read.
struct Update {
  std::shared_ptr<Variable> variable;
  Tensor value;
};

/// How a tensor lies in memory that is not the plan's.
struct Layout {
  /// In elements, and not negative.
  Dims strides;
  int64_t alignment = 0;
};

/// A whole step as one graph.
struct Program {
  /// Placeholders.
  Tensors inputs;
  Tensors outputs;
  std::vector<Update> updates;
  /// Whether to compute values again, for up to two fifths more time, rather than keep them.
  bool savesMemory = false;
  /// Whether the caller holds the inputs, the variables and the outputs, and may change them between runs.
  /// Each input then has one of `layouts`, and each output gets a buffer of its own in any gapless layout.
  bool borrowed = false;
  std::vector<Layout> layouts;
};

}  // namespace trestle
