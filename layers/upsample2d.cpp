#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Upsample2d final : public Layer {
  Property<std::string> method_{this, "upsample", required,
                                "bilinear reads at (i + 0.5) / factor - 0.5, clamped to the edges.",
                                kinds::oneOf({"nearest", "bilinear"})};
  Property<Dims> factors_{this, "kernel_size", required, "The two factors.", kinds::pair(1)};

  Tensor stretch(const Tensor& x, int axis) const {
    const auto factor = static_cast<double>((*factors_)[axis - 2]);
    const int64_t size = x.size(axis) * (*factors_)[axis - 2];
    const auto pick = [&](const auto& place) { return gather(x, mapAs({DType::i64, {size}}, place), axis); };
    if (*method_ == "nearest") return pick([&] { return indexAlong(-1) / factor; });

    // Counted in halves of an output step, the source position is a whole number.
    const auto halves = [&](int along) { return maximum(2 * indexAlong(along) + (1 - factor), 0); };
    const Tensor below = pick([&] { return halves(-1) / (2 * factor); });
    const Tensor above =
        pick([&] { return minimum(halves(-1) / (2 * factor) + 1, static_cast<double>(x.size(axis) - 1)); });
    const Tensor shares = mapAs({DType::f32, Dims::filled(4, 1).with(axis, size)}, [&] {
      return (halves(axis - 4) % (2 * factor)).to(DType::f32) / (2 * factor);
    });
    return mapAs(
        below.type(), [](Scalar a, Scalar b, Scalar share) { return a + (b - a) * share; }, below, above,
        shares);
  }

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {stretch(stretch(inputs[0], 3), 2)};
  }
};

const bool registered = layerTypes().add<Upsample2d>("upsample2d", "Multiplies H and W by whole factors.");

}  // namespace
}  // namespace trestle
