// Augmentation and scaling as layers, so that they run on the device.
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Flip final : public Layer {
  Property<std::string> direction_{this, "flip_direction", "horizontal_and_vertical",
                                   "horizontal reverses W.",
                                   kinds::oneOf({"horizontal", "vertical", "horizontal_and_vertical"})};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    Tensor x = inputs[0];
    for (const auto& [axis, word] : {std::pair(3, "horizontal"), {2, "vertical"}}) {
      if (!pass.training() || direction_->find(word) == std::string::npos) continue;
      x = mapAs(
          x.type(), [](Scalar uniform, Scalar a, Scalar b) { return select(uniform < 0.5, a, b); },
          pass.uniform({x.size(0), 1, 1, 1}), x, flip(x, axis));
    }
    return {x};
  }
};

class Translate final : public Layer {
  Property<double> share_{this, "random_translate", required, "The largest shift, as a share of H and of W.",
                          kinds::number(0, 1)};

  /// Interpolates between the two nearest whole shifts.
  Tensor shift(Pass& pass, const Tensor& x, int axis) const {
    const auto size = static_cast<double>(x.size(axis));
    // Two sizes are added, which reflection undoes, so that truncating rounds down.
    const Tensor offset = map([&](Scalar uniform) { return (2 * uniform - 1) * (*share_ * size) + 2 * size; },
                              pass.uniform({x.size(0), 1, 1, 1}));
    const auto reflected = [&](Scalar offset) {
      const Scalar place = (indexAlong(axis - 4) + offset.to(DType::i64)) % (2 * size);
      return minimum(place, (2 * size - 1) - place);
    };
    // One more than the axis has, so that it holds both shifts.
    const int64_t count = x.size(axis) + 1;
    const Tensor moved =
        takeAlong(x, mapAs({DType::i64, offset.shape().with(axis, count)}, reflected, offset), axis);
    return mapAs(
        x.type(),
        [](Scalar a, Scalar b, Scalar offset) { return a + (b - a) * (offset - offset.to(DType::i64)); },
        slice(moved, axis, 0, count - 1), slice(moved, axis, 1, count), offset);
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return pass.training() && *share_ > 0 ? Tensors{shift(pass, shift(pass, inputs[0], 3), 2)} : inputs;
  }
};

class L2Norm final : public Layer {
  Property<double> epsilon_{this, "epsilon", "0.001", "Added to the norm.",
                            kinds::number(0, kinds::unbounded, kinds::Ends::high)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Tensor squares =
        sum(mapAs({computeType(x.dtype()), x.shape()}, std::multiplies(), x, x), {1, 2, 3});
    // The root has no derivative at 0, where the true one of the whole is finite.
    return {mapAs(
        x.type(), [&](Scalar x, Scalar squares) { return x / (sqrt(maximum(squares, 1e-30)) + *epsilon_); },
        x, squares)};
  }
};

const bool registered =
    layerTypes().add<Flip>(
        "preprocess_flip",
        "In training, flips each sample in each allowed direction with a chance of a half.") &&
    layerTypes().add<Translate>("preprocess_translate",
                                "In training, shifts each sample at random, reflecting at the borders.") &&
    layerTypes().add<L2Norm>("preprocess_l2norm", "Divides each sample by its length.");

}  // namespace
}  // namespace trestle
