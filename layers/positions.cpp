// The layers that tell a row its place in the sequence.
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "layers/layer.h"

namespace trestle {
namespace {

/// At row t and columns 2i and 2i + 1: t / 10000^(2i / W).
Scalar angle(const Tensor& x) {
  return indexAlong(-2) *
         exp((indexAlong(-1) / 2).to(DType::f32) * (-2 * std::log(10000.0) / static_cast<double>(x.size(3))));
}

/// A value for each row and column, which the whole batch shares.
template <class F>
Tensor table(const Tensor& x, const F& formula) {
  return mapAs({DType::f32, {x.size(2), x.size(3)}}, [&] { return formula(angle(x), indexAlong(-1) % 2); });
}

class PositionalEncoding final : public Layer {
  Property<int64_t> longest_{this, "max_timestep", unset, "If given, H may not be larger.",
                             kinds::integer(1)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(2) > longest_.valueOr(x.size(2)))
      throw longest_.error(fmt::format("the input has {} rows", x.size(2)));
    return {mapAs(x.type(), std::plus(), x,
                  table(x, [](Scalar angle, Scalar odd) { return select(odd, cos(angle), sin(angle)); }))};
  }
};

class RotaryEmbedding final : public Layer {
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(3) % 2 != 0) throw InputError("needs an even W, not {}", sampleText(x));
    const Tensor partner = gather(x, mapAs({DType::i64, {x.size(3)}}, [] { return indexAlong(-1) ^ 1; }), 3);
    const Tensor cosine = table(x, [](Scalar angle, Scalar /*odd*/) { return cos(angle); });
    const Tensor sine =
        table(x, [](Scalar angle, Scalar odd) { return select(odd, sin(angle), -sin(angle)); });
    return {mapAs(
        x.type(), [](Scalar x, Scalar partner, Scalar c, Scalar s) { return x * c + partner * s; }, x,
        partner, cosine, sine)};
  }
};

const bool registered =
    layerTypes().add<PositionalEncoding>(
        "positional_encoding",
        "At row t, adds the sine (column 2i) or cosine (column 2i + 1) of t / 10000^(2i / W).") &&
    layerTypes().add<RotaryEmbedding>(
        "rotary_embedding", "At row t, rotates columns 2i and 2i + 1 by the angle t / 10000^(2i / W).");

}  // namespace
}  // namespace trestle
