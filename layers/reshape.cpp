#include "graph/ops/shape.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Reshape final : public Layer {
  /// Empty for -1.
  static Kind<Dims> targetKind() {
    return {kinds::shape().expected + ", or -1 to flatten", [](const Setting& setting) {
              return setting.value == "-1" ? Dims{} : kinds::shape().parse(setting);
            }};
  }

  Property<Dims> target_{this, "target_shape", required, "The shape of one sample.", targetKind()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Dims sample = x.shape().slice(1, 4);
    const Dims target = target_->empty() ? Dims{1, 1, sample.count()} : *target_;
    if (target.count() != sample.count()) {
      throw target_.error(fmt::format("that is {} values, but the input {} has {}", target.count(),
                                      toColonString(sample), sample.count()));
    }
    return {reshape(x, {x.size(0), target[0], target[1], target[2]})};
  }
};

const bool registered =
    layerTypes().add<Reshape>("reshape", "The same values in the same order, under another shape.");

}  // namespace
}  // namespace trestle
