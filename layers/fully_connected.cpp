#include "graph/ops/matmul.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class FullyConnected final : public WeightedLayer {
  Property<int64_t> unit_{this, "unit", required, "Width of the output.", kinds::integer(1)};

  Property<int64_t> loraRank_{this, "lora_rank", unset,
                              "Freezes the weight and bias, and trains an added product of this rank.",
                              kinds::integer(1)};
  Property<double> loraAlpha_{this, "lora_alpha", unset, "Scales that product by this over the rank.",
                              kinds::number(0, kinds::unbounded, kinds::Ends::high)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (loraAlpha_.has() && !loraRank_.has()) loraRank_.throwMissing();
    WeightSpec base = weightSpec("weight", {1, 1, x.size(3), *unit_});
    WeightSpec offset = biasSpec("bias", {1, 1, 1, *unit_});
    base.frozen = offset.frozen = loraRank_.has();
    const Tensor product = matmul(x, pass.weight(base));
    const Tensor y = plus(product, bias(pass, offset));
    if (!loraRank_.has()) return {y};

    WeightSpec down = weightSpec("lora_a", {1, 1, x.size(3), *loraRank_});
    WeightSpec up = weightSpec("lora_b", {1, 1, *loraRank_, *unit_});
    down.initializer = "zeros";
    up.initializer = "lecun_normal";
    up.scale = 1;
    const Tensor narrow = matmul(x, pass.weight(down));
    const auto rank = static_cast<double>(*loraRank_);
    return {y + matmul(narrow, pass.weight(up)) * (loraAlpha_.valueOr(rank) / rank)};
  }
};

const bool registered = layerTypes().add<FullyConnected>(
    "fully_connected", "x times weight, plus bias, along W. It does not flatten: C:H:W gives C:H:unit.");

}  // namespace
}  // namespace trestle
