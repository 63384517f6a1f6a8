#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Input final : public Layer {
  Property<bool> normalization_{this, "normalization", "false",
                                "Scales each batch to 0..1 by its smallest and largest value.",
                                kinds::boolean()};
  Property<bool> standardization_{this, "standardization", "false",
                                  "Then gives each sample mean 0 and deviation 1.", kinds::boolean()};

  /// A constant input becomes 0.
  static Scalar rescale(Scalar x, Scalar origin, Scalar unit) { return (x - origin) / select(unit, unit, 1); }

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    Tensor x = inputs[0];
    if (*normalization_) {
      const Tensor low = min(x, allAxes(4));
      x = map(rescale, x, low, max(x, allAxes(4)) - low);
    }
    if (*standardization_) {
      // Measured from the smallest value first, so that rounding cannot give a constant sample a spread.
      x = x - min(x, {1, 2, 3});
      const Tensor centre = mean(x, {1, 2, 3});
      const Tensor variance = mean((x - centre) * (x - centre), {1, 2, 3});
      x = map(rescale, x, centre, map([](Scalar v) { return sqrt(v); }, variance));
    }
    return {x};
  }
};

const bool registered = layerTypes().add<Input>("input", "Where data enters. It needs `input_shape`.");

}  // namespace
}  // namespace trestle
