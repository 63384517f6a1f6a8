#include "graph/ops/shape.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Concat final : public Layer {
  Property<int64_t> axis_{this, "axis", unset,
                          "As in nntrainer, by default 3 if the first input's C is above 1, else 1.",
                          kinds::integer(1, 3)};

  Arity inputCount() const override { return {1, many}; }

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {concat(inputs, static_cast<int>(axis_.valueOr(inputs[0].size(1) > 1 ? 3 : 1)))};
  }
};

const bool registered = layerTypes().add<Concat>("concat", "Joins its inputs along one axis.");

}  // namespace
}  // namespace trestle
