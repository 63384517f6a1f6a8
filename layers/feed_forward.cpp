#include "layers/activation.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class FeedForward final : public AdaptableLayer {
  Property<int64_t> unit_{this, "unit", unset, "Width of the hidden layer; by default four times W.",
                          kinds::integer(1)};
  Property<std::string> hiddenActivation_{this, "hidden_activation", "gelu",
                                          "Of the hidden layer, or of its gate.",
                                          kinds::oneOf(activationNames())};
  Property<bool> gated_{this, "gated", "false",
                        "Multiplies the hidden layer by an activated gate: with swish, SwiGLU.",
                        kinds::boolean()};
  Property<double> outputStd_{this, "output_std", unset, "weight_std for the last matrix alone.",
                              kinds::number(0)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const int64_t unit = unit_.valueOr(4 * x.size(3));
    Tensor hidden = activate(*hiddenActivation_, dense(pass, *gated_ ? "gate" : "up", x, unit));
    if (*gated_) hidden = hidden * dense(pass, "up", x, unit);
    return {dense(pass, "down", hidden, x.size(3), outputStd_)};
  }
};

const bool registered =
    layerTypes().add<FeedForward>("feed_forward", "The two-layer network of a transformer block, along W.");

}  // namespace
}  // namespace trestle
