#include "graph/ops/matmul.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class FullyConnected final : public WeightedLayer {
  Property<int64_t> unit_{this, "unit", required, "Width of the output.", kinds::integer(1)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    return {addBias(pass, matmul(x, weight(pass, "weight", {1, 1, x.size(3), *unit_})), {1, 1, 1, *unit_})};
  }
};

const bool registered = layerTypes().add<FullyConnected>(
    "fully_connected", "x times weight, plus bias, along W. It does not flatten: C:H:W gives C:H:unit.");

}  // namespace
}  // namespace trestle
