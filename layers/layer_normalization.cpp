#include "graph/ops/norm.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class LayerNormalization final : public NormLayer {
  Property<std::vector<int64_t>> axis_{this, "axis", required, "The axes to normalise over.",
                                       kinds::listOf(kinds::integer(1, 3))};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    Dims axes;
    Dims shape = Dims::filled(4, 1);
    for (const int64_t axis : *axis_) {
      if (!axes.contains(axis)) axes.push_back(axis);
      shape[axis] = x.shape()[axis];
    }
    const Tensor scale = gamma(pass, shape);
    return {layerNorm(x, scale, beta(pass, shape), axes, *epsilon)};
  }
};

const bool registered = layerTypes().add<LayerNormalization>(
    "layer_normalization", "Normalises each sample over the listed axes, with the biased variance.");

}  // namespace
}  // namespace trestle
