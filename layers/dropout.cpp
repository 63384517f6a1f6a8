#include "layers/dropout.h"

namespace trestle {
namespace {

class Dropout final : public Layer {
  Property<double> rate_{this, "dropout_rate", "0",
                         "The chance that a value is dropped; 0.001 or less is off.", kinds::number(0, 1)};

  Arity inputCount() const override { return {1, many}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    Tensors outputs;
    for (const Tensor& input : inputs) outputs.push_back(dropout(pass, input, *rate_));
    return outputs;
  }
};

const bool registered = layerTypes().add<Dropout>(
    "dropout", "In training, zeroes values at random and scales the rest up. Each input gives an output.");

}  // namespace

bool dropsOut(const Pass& pass, double rate) { return pass.training() && rate > 0.001; }

Tensor dropout(Pass& pass, const Tensor& x, double rate) {
  if (!dropsOut(pass, rate)) return x;
  const double scale = rate < 1 ? 1 / (1 - rate) : 0;
  return pass.mapRandom([&](Scalar x, Scalar uniform) { return x * select(uniform < rate, 0, scale); }, x);
}

}  // namespace trestle
