#include "graph/ops/elementwise.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Prelu final : public Layer {
  Property<int64_t> axis_{this, "axis", unset,
                          "The axis that has its own slopes; by default 1 if C is above 1, else 3.",
                          kinds::integer(1, 3)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const int64_t axis = axis_.valueOr(x.size(1) > 1 ? 1 : 3);
    const Tensor slope = pass.weight({.name = "slope",
                                      .shape = Dims::filled(4, 1).with(axis, x.shape()[axis]),
                                      .initializer = "ones",
                                      .scale = 0.25});
    return {mapAs(x.type(), [](Scalar x, Scalar slope) { return select(x > 0, x, slope * x); }, x, slope)};
  }
};

const bool registered =
    layerTypes().add<Prelu>("prelu", "A ReLU with a trained slope below 0, which starts at 0.25.");

}  // namespace
}  // namespace trestle
