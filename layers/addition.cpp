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
      // Adding a product's result leaves the sum as narrow as that. Otherwise a residual stream that starts
      // wide, as an embedding does, would double the traffic of every norm.
      const DType narrow = SiteScope::current()->productType;
      const bool narrows = narrow != DType::f32 && (total.dtype() == narrow || inputs[i].dtype() == narrow);
      total = narrows ? mapAs({narrow, total.shape()}, std::plus(), total, inputs[i]) : total + inputs[i];
    }
    return {total};
  }
};

const bool registered = layerTypes().add<Addition>(
    "addition", "The sum of its inputs, shaped like the first. Axes of size 1 in the others are stretched.");

}  // namespace
}  // namespace trestle
