// A plugin with a layer, an op of its own with a gradient and a CPU kernel, and an optimizer.
#include "engine/context.h"
#include "engine/plugin/types.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "layers/layer.h"
#include "model/optimizer.h"

using namespace trestle;

namespace {

/// x + sin(a x)^2. The definition runs on every engine that has no kernel for it.
const Op snakeOp{
    .name = "snake",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      return {
          mapAs(in[0].type(), [](Scalar x, Scalar a) { return x + sin(a * x) * sin(a * x); }, in[0], in[1])};
    },
    .gradient = [](const Backward& b) -> Tensors {
      const Tensor& x = b.inputs[0];
      const Tensor& a = b.inputs[1];
      const Tensor inner =
          map([](Scalar g, Scalar x, Scalar a) { return g * sin(2 * a * x); }, b.upstream[0], x, a);
      return {cast(b.upstream[0] + inner * a, x.dtype()), sumTo(inner * x, a.type())};
    },
};

class SnakeKernel final : public Kernel {
 public:
  static bool claim(Call& call) {
    call.inputs[0].require(allAxes(call.inputs[0].shape.size()));
    return call.inputs[0].dtype == DType::f32 &&
           call.inputs[1].type() == TensorType{DType::f32, {1, 1, 1, 1}};
  }

  explicit SnakeKernel(const Call& call) : count_(call.inputs[0].shape.count()) {}

  void run(const Launch& launch) override {
    const auto* x = static_cast<const float*>(launch.inputs[0]);
    const float a = *static_cast<const float*>(launch.inputs[1]);
    auto* y = static_cast<float*>(launch.outputs[0]);
    for (int64_t i = 0; i < count_; ++i) y[i] = x[i] + (1 - std::cos(2 * a * x[i])) / 2;
  }

 private:
  int64_t count_;
};

class Snake final : public Layer {
  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return apply(snakeOp, {inputs[0], pass.weight({"frequency", {1, 1, 1, 1}, "ones"})});
  }
};

class SoftSign final : public Optimizer {
 public:
  SoftSign() : Optimizer("0.001") {}

 private:
  Property<double> softness_{this, "softness", "0.01", "Gradients smaller than this take shorter steps.",
                             kinds::number(1e-12)};

  Tensors update(const Step& step) const override {
    const auto descend = [&](Scalar w, Scalar g, Scalar rate) {
      return w - rate * g / (abs(g) + *softness_);
    };
    return {map(descend, step.weight, step.gradient, step.rate)};
  }
};

}  // namespace

TRESTLE_PLUGIN_TYPES() {
  layerTypes().add<Snake>("snake", "x + sin(a x)^2, with a trained frequency a.");
  optimizerTypes().add<SoftSign>("softsign", "Steps by the rate, in the direction of the gradient's sign.");
  const auto create = [](const Call& call, Stream&) { return std::make_unique<SnakeKernel>(call); };
  Engine::Global().getRegisteredContext("cpu").factory.add(snakeOp, {SnakeKernel::claim, create});
}
