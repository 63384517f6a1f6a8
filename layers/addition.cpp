#include "graph/ops/elementwise.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Addition final : public Layer {
  Arity inputCount() const override { return {1, many}; }

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    Tensor total = inputs[0];
    for (size_t i = 1; i < inputs.size(); ++i) {
      if (broadcastShapes(total.shape(), inputs[i].shape()) != total.shape()) {
        throw error(
            fmt::format("cannot add {} to its first input, {}", sampleText(inputs[i]), sampleText(total)));
      }
      total = total + inputs[i];
    }
    return {total};
  }
};

const bool registered = layerTypes().add<Addition>(
    "addition", "The sum of its inputs, shaped like the first. Axes of size 1 in the others are stretched.");

}  // namespace
}  // namespace trestle
