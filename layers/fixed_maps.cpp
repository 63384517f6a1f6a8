// Small layers without weights, which models from other frameworks have.
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"
#include "layers/layer.h"
#include "layers/padding.h"

namespace trestle {
namespace {

class Rescale final : public Layer {
  Property<double> scale_{this, "scale", "1", "The factor.", kinds::number()};
  Property<double> offset_{this, "offset", "0", "Added afterwards.", kinds::number()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {map([&](Scalar x) { return x * *scale_ + *offset_; }, inputs[0])};
  }
};

class Rectifier final : public Layer {
  Property<double> slope_{this, "negative_slope", "0", "The slope below 0.", kinds::number()};
  Property<double> most_{this, "max_value", unset, "The largest output; 6 makes it ReLU6.", kinds::number(0)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const auto capped = [&](Scalar x) { return most_.has() ? minimum(x, *most_) : x; };
    // With no slope the formula is shorter, and gives 0 and not NaN for minus infinity.
    const auto rectified = [&](Scalar x) {
      return *slope_ == 0 ? capped(relu(x)) : select(x > 0, capped(x), *slope_ * x);
    };
    return {map(rectified, inputs[0])};
  }
};

class ZeroPadding final : public Layer {
  Property<Padding> padding_{this, "padding", required, "How many rows and columns.", Padding::kind()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    if (padding_->same) throw padding_.error("there is no window, so give numbers");
    Tensor y = inputs[0];
    for (const int axis : {2, 3}) {
      const auto zeros = [&](int64_t count) { return full({y.dtype(), y.shape().with(axis, count)}, 0); };
      Tensors parts{zeros(padding_->before[axis - 2]), y, zeros(padding_->after[axis - 2])};
      std::erase_if(parts, [&](const Tensor& part) { return part.size(axis) == 0; });
      y = concat(parts, axis);
    }
    return {y};
  }
};

const bool registered =
    layerTypes().add<Rescale>("rescale", "x times scale, plus offset.") &&
    layerTypes().add<Rectifier>("rectifier", "A ReLU with a fixed slope below 0, or an upper limit.") &&
    layerTypes().add<ZeroPadding>("zero_padding2d", "Puts zeros around H and W.");

}  // namespace
}  // namespace trestle
