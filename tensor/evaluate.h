// Running graphs from host arrays.
#pragma once

#include "engine/context.h"
#include "tensor/array.h"

namespace trestle {

class Plan;
class Runtime;

/// The values of a placeholder.
struct Feed {
  Tensor placeholder;
  Array values;
};

/// Plans the outputs and runs them once, each op on the engine of its site.
std::vector<Array> evaluate(const Tensors& outputs, const std::vector<Feed>& feeds = {},
                            const RunOptions& options = {});

/// An output of the plan's last run.
Array fetch(Plan& plan, size_t output, const TensorType& type);
Array read(Runtime& runtime, Variable& variable);
/// Converts the dtype if need be. The number of elements must match.
void write(Runtime& runtime, Variable& variable, const Array& values);

}  // namespace trestle
