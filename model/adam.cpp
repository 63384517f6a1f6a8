#include "graph/ops/elementwise.h"
#include "model/optimizer.h"

namespace trestle {
namespace {

class Adam : public Optimizer {
 public:
  explicit Adam(const char* defaultEpsilon = "1e-7")
      : Optimizer("0.001"),
        epsilon_{this, "epsilon", defaultEpsilon, "Added to the root of the second moment.",
                 kinds::number(0, kinds::unbounded, kinds::Ends::high)} {}

 private:
  Property<double> epsilon_;
  Property<double> beta1_{this, "beta1", "0.9", "Decay of the first moment.",
                          kinds::number(0, 1, kinds::Ends::low)};
  Property<double> beta2_{this, "beta2", "0.999", "Decay of the second moment.",
                          kinds::number(0, 1, kinds::Ends::low)};
  Property<bool> torchRef_{this, "torch_ref", "false",
                           "Adds epsilon after the bias correction, as PyTorch does.", kinds::boolean()};

  virtual double weightDecay() const { return 0; }
  std::vector<std::string> slots() const override { return {"m", "v"}; }

  /// 1 - beta^t, in a form that keeps its digits in f32 when beta is near 1.
  static Scalar correction(double beta, Scalar count, DType dtype) {
    return -expm1((count + 1).to(dtype) * std::log(beta));
  }

  Tensors update(const Step& step) const override {
    const Tensor root = mapAs(
        step.rate.type(), [&](Scalar count) { return sqrt(correction(*beta2_, count, step.rate.dtype())); },
        step.count);
    const Tensor size =
        map([&](Scalar rate, Scalar root,
                Scalar count) { return rate * root / correction(*beta1_, count, rate.type()); },
            step.rate, root, step.count);
    const Tensor m = map([&](Scalar m, Scalar g) { return *beta1_ * m + (1 - *beta1_) * g; }, step.slots[0],
                         step.gradient);
    const Tensor v = map([&](Scalar v, Scalar g) { return *beta2_ * v + (1 - *beta2_) * (g * g); },
                         step.slots[1], step.gradient);
    const auto descend = [&](Scalar w, Scalar m, Scalar v, Scalar size, Scalar root, Scalar rate) {
      if (weightDecay() > 0) w = w - (rate * weightDecay()) * w;
      return w - size * m / (sqrt(v) + (*torchRef_ ? *epsilon_ * root : *epsilon_));
    };
    return {map(descend, step.weight, m, v, size, root, step.rate), m, v};
  }
};

class AdamW final : public Adam {
 public:
  AdamW() : Adam("1e-8") {}

 private:
  Property<double> weightDecay_{this, "weight_decay", "0",
                                "Each step shrinks every trained weight and bias by rate times this.",
                                kinds::number(0)};

  double weightDecay() const override { return *weightDecay_; }
  bool decays() const override { return true; }
};

const bool registered =
    optimizerTypes().add<Adam>("adam", "Adam, with both bias corrections applied to the rate.") &&
    optimizerTypes().add<AdamW>("adamw",
                                "Adam with decoupled weight decay. The layers' own decay keys do not apply.");

}  // namespace
}  // namespace trestle
