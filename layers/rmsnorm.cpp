#include "graph/ops/norm.h"
#include "layers/initializer.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class RmsNorm final : public Layer {
  Property<double> epsilon_{this, "epsilon", "0.001", "Added to the mean square.",
                            kinds::number(0, kinds::unbounded, kinds::Ends::high)};
  Property<std::string> gammaInitializer_{this, "gamma_initializer", "ones", "How gamma starts.",
                                          initializerKind()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    return {rmsNorm(x, pass.weight({"gamma", {1, 1, 1, x.size(3)}, *gammaInitializer_}), *epsilon_)};
  }
};

const bool registered =
    layerTypes().add<RmsNorm>("rmsnorm",
                              "Divides by the root mean square over W, then scales by a trained gamma.") &&
    layerTypes().add<RmsNorm>("rms_norm", "Another name for `rmsnorm`.");

}  // namespace
}  // namespace trestle
