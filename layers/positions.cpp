// The layers that tell a row its place in the sequence.
#include "graph/ops/attention.h"
#include "graph/ops/elementwise.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class PositionalEncoding final : public Layer {
  Property<int64_t> longest_{this, "max_timestep", unset, "If given, H may not be larger.",
                             kinds::integer(1)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(2) > longest_.valueOr(x.size(2)))
      throw longest_.error(fmt::format("the input has {} rows", x.size(2)));
    const auto wave = [&] {
      const Scalar pace = exp((indexAlong(-1) / 2).to(DType::f32) *
                              (-2 * std::log(10000.0) / static_cast<double>(x.size(3))));
      return select(indexAlong(-1) % 2, cos(indexAlong(-2) * pace), sin(indexAlong(-2) * pace));
    };
    // The whole batch shares the table.
    return {mapAs(x.type(), std::plus(), x, mapAs({DType::f32, {x.size(2), x.size(3)}}, wave))};
  }
};

class RotaryEmbedding final : public Layer {
  Property<std::string> pairing_{this, "pairing", "adjacent", "Columns 2i and 2i + 1, or i and i + W / 2.",
                                 kinds::oneOf({"adjacent", "halves"})};
  Property<double> base_{this, "base", "10000", "Of the angles.", kinds::number(1)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(3) % 2 != 0) throw InputError("needs an even W, not {}", sampleText(x));
    return {rotate(x, 2, *pairing_ == "halves" ? Pairing::halves : Pairing::adjacent, *base_)};
  }
};

const bool registered =
    layerTypes().add<PositionalEncoding>(
        "positional_encoding",
        "At row t, adds the sine (column 2i) or cosine (column 2i + 1) of t / 10000^(2i / W).") &&
    layerTypes().add<RotaryEmbedding>(
        "rotary_embedding", "At row t, rotates pair i of the columns by the angle t / base^(2i / W).");

}  // namespace
}  // namespace trestle
