// Gradients of eager code. Tensor itself has requireGrad, backward, grad, zeroGrad and detach.
#pragma once

#include "graph/tensor.h"

namespace trestle {

/// While it lives, this thread's ops leave no trace for gradients, and tensors that require one may be
/// changed.
class NoGrad {
 public:
  /// With false it turns gradients back on instead.
  explicit NoGrad(bool off = true);
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool wasRecording_;
};

struct GradOptions {
  /// For each output; it may be left out for outputs of one element.
  Tensors seeds;
  /// Whether the gradients can be differentiated in their turn. That keeps the graph too.
  bool createGraph = false;
  bool keepGraph = false;
};

/// The gradient of the outputs with respect to each input: zeros where none flows. No `grad` is changed.
Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options = {});

/// What a user's gradient is given. It returns one tensor for each input, or no tensor where none flows.
struct Gradient {
  Tensors inputs;
  Tensors outputs;
  /// Zeros for an output that got no gradient.
  Tensors upstream;
};

/// Which of Gradient's tensors are kept for it. The others are left unset, and may change meanwhile.
enum class Saves : uint8_t { nothing, inputs, outputs, both };

/// Calls `forward`, which may be any code, with gradients off, and has `backward` stand for its gradient.
Tensors withGradient(const Tensors& inputs, const std::function<Tensors(const Tensors& inputs)>& forward,
                     std::function<Tensors(const Gradient& given)> backward, Saves saves = Saves::both);

}  // namespace trestle
