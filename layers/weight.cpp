#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class Parameter final : public WeightedLayer {
  Property<Dims> shape_{this, "dim", required, "The weight's shape.", kinds::shape()};
  Property<std::string> weightName_{this, "weight_name", "weight", "Its name in weight files.",
                                    kinds::name()};
  Property<std::string> dtype_{this, "tensor_dtype", "fp32", "Weights are kept in fp32.",
                               kinds::oneOf({"fp32"})};

  Arity inputCount() const override { return {0, 0}; }

  Tensors forward(Pass& pass, const Tensors& /*inputs*/) const override {
    const Dims shape{1, (*shape_)[0], (*shape_)[1], (*shape_)[2]};
    return {broadcastTo(weight(pass, *weightName_, shape), shape.with(0, pass.batchSize()))};
  }
};

const bool registered =
    layerTypes().add<Parameter>("weight", "Has no input, and gives one trained weight for every sample.");

}  // namespace
}  // namespace trestle
