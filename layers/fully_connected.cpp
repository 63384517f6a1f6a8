#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class FullyConnected final : public AdaptableLayer {
  Property<int64_t> unit_{this, "unit", required, "Width of the output.", kinds::integer(1)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return {product(pass, inputs[0], {.width = *unit_})};
  }
};

const bool registered = layerTypes().add<FullyConnected>(
    "fully_connected", "x times weight, plus bias, along W. It does not flatten: C:H:W gives C:H:unit.");

}  // namespace
}  // namespace trestle
