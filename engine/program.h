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
};

}  // namespace trestle
