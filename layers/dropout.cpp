#include "layers/layer.h"

namespace trestle {
namespace {

class Dropout final : public Layer {
  Property<double> rate_{this, "dropout_rate", "0",
                         "The chance that a value is dropped; 0.001 or less is off.", kinds::number(0, 1)};

  Arity inputCount() const override { return {1, many}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    if (!pass.training() || *rate_ <= 0.001) return inputs;
    const double scale = *rate_ < 1 ? 1 / (1 - *rate_) : 0;
    Tensors outputs;
    for (const Tensor& input : inputs) {
      outputs.push_back(pass.mapRandom(
          [&](Scalar x, Scalar uniform) { return x * select(uniform < *rate_, 0, scale); }, input));
    }
    return outputs;
  }
};

const bool registered = layerTypes().add<Dropout>(
    "dropout", "In training, zeroes values at random and scales the rest up. Each input gives an output.");

}  // namespace
}  // namespace trestle
