// The layers that tell a row its place in the sequence.
#include "engine/planner/keep.h"
#include "graph/ops/attention.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"
#include "layers/decoding.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class PositionalEncoding final : public Layer {
  Property<int64_t> longest_{this, "max_timestep", unset, "If given, H may not be larger.",
                             kinds::integer(1)};
  Property<std::string> pairing_{this, "pairing", "adjacent",
                                 "With `halves`, all the sines come first, and then the cosines.",
                                 kinds::oneOf({"adjacent", "halves"})};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Decoding* decoding = pass.decoding();
    if (decoding == nullptr && x.size(2) > longest_.valueOr(x.size(2)))
      throw longest_.error(fmt::format("the input has {} rows", x.size(2)));
    const auto wave = [&](Scalar place) {
      const Scalar column = indexAlong(-1);
      const double half = std::ceil(static_cast<double>(x.size(3)) / 2);
      const bool inHalves = *pairing_ == "halves";
      const Scalar pace = exp((inHalves ? column % half : column / 2).to(DType::f32) *
                              (-2 * std::log(10000.0) / static_cast<double>(x.size(3))));
      return select(inHalves ? column / half : column % 2, cos(place * pace), sin(place * pace));
    };
    // In training the whole batch shares the table.
    const Tensor table =
        decoding != nullptr
            ? mapAs({DType::f32, x.shape().with(1, 1)}, wave,
                    reshape(decoding->places, {x.size(0), 1, x.size(2), 1}))
            : keep(mapAs({DType::f32, {x.size(2), x.size(3)}}, [&] { return wave(indexAlong(-2)); }));
    return {mapAs(x.type(), std::plus(), x, table)};
  }
};

class RotaryEmbedding final : public Layer {
  Property<std::string> pairing_{this, "pairing", "adjacent", "Columns 2i and 2i + 1, or i and i + W / 2.",
                                 kinds::oneOf({"adjacent", "halves"})};
  Property<double> base_{this, "base", "10000", "Of the angles.", kinds::number(1)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(3) % 2 != 0) throw InputError("needs an even W, not {}", sampleText(x));
    return {rotate(x, 2, *pairing_ == "halves" ? Pairing::halves : Pairing::adjacent, *base_,
                   pass.decoding() != nullptr ? pass.decoding()->places : Tensor())};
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
