#pragma once

#include <memory>

#include "graph/tensor.h"

namespace trestle {

/// Gives a variable a new value. All updates take effect together, after everything has been read.
struct Update {
  std::shared_ptr<Variable> variable;
  Tensor value;
};

/// A whole step as one graph.
struct Program {
  /// Placeholders.
  Tensors inputs;
  Tensors outputs;
  std::vector<Update> updates;
  /// Whether to compute values again, for up to two fifths more time, rather than keep them.
  bool savesMemory = false;
};

}  // namespace trestle
