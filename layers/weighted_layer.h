#pragma once

#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "layers/initializer.h"
#include "layers/layer.h"

namespace trestle {

/// A layer with a weight and a bias, each of which can decay.
class DecayingLayer : public Layer {
 protected:
  Property<double> weightDecay{this, "weight_decay", "0",
                               "Adds this times the weight to its gradient, except under adamw.",
                               kinds::number(0)};
  Property<double> biasDecay{this, "bias_decay", "0", "The same for the bias.", kinds::number(0)};
};

/// A product with a weight, plus a bias.
class WeightedLayer : public DecayingLayer {
 protected:
  WeightSpec weightSpec(const std::string& weightName, const Dims& shape) const {
    const double l2 = *regularizer_ == "l2norm" ? *regularizerConstant_ : 0;
    return {.name = weightName,
            .shape = shape,
            .initializer = weightStd_.has() ? "normal" : *weightInitializer_,
            .decay = *weightDecay,
            .l2 = l2,
            .scale = weightStd_.valueOr(1)};
  }
  WeightSpec biasSpec(const std::string& biasName, const Dims& shape) const {
    return {.name = biasName, .shape = shape, .initializer = *biasInitializer_, .decay = *biasDecay};
  }

  Tensor weight(Pass& pass, const std::string& weightName, const Dims& shape) const {
    return pass.weight(weightSpec(weightName, shape));
  }
  /// No tensor if biases are disabled.
  Tensor bias(Pass& pass, const WeightSpec& spec) const {
    return *disableBias_ ? Tensor() : pass.weight(spec);
  }
  static Tensor plus(const Tensor& y, const Tensor& bias) { return bias ? y + cast(bias, y.dtype()) : y; }
  Tensor addBias(Pass& pass, const Tensor& y, const Dims& shape, const std::string& biasName = "bias") const {
    return plus(y, bias(pass, biasSpec(biasName, shape)));
  }
  /// x times "ROLE_weight", plus "ROLE_bias", along W. With a `deviation`, the weight starts with that one.
  Tensor dense(Pass& pass, const std::string& role, const Tensor& x, int64_t width,
               std::optional<double> deviation = {}) const {
    WeightSpec spec = weightSpec(role + "_weight", {1, 1, x.size(3), width});
    if (deviation) {
      spec.initializer = "normal";
      spec.scale = *deviation;
    }
    return addBias(pass, matmul(x, pass.weight(spec)), {1, 1, 1, width}, role + "_bias");
  }
  Tensor dense(Pass& pass, const std::string& role, const Tensor& x, int64_t width,
               const Property<double>& deviation) const {
    return dense(pass, role, x, width, deviation.has() ? std::optional(*deviation) : std::nullopt);
  }

 private:
  Property<std::string> weightInitializer_{this, "weight_initializer", "xavier_uniform",
                                           "How the weight starts.", initializerKind()};
  Property<double> weightStd_{this, "weight_std", unset,
                              "If set, it starts normal with this deviation instead.", kinds::number(0)};
  Property<std::string> biasInitializer_{this, "bias_initializer", "zeros", "How the bias starts.",
                                         initializerKind()};
  Property<bool> disableBias_{this, "disable_bias", "false", "Leaves the bias out.", kinds::boolean()};
  Property<std::string> regularizer_{
      this, "weight_regularizer", "none",
      "l2norm adds constant / 2 times the weight's sum of squares to the loss.",
      kinds::oneOf({"none", "l2norm"})};
  Property<double> regularizerConstant_{this, "weight_regularizer_constant", "1",
                                        "The regularizer's constant.", kinds::number(0)};
  Property<bool> print_{this, "print", "false", "Has no effect; accepted for nntrainer's files.",
                        kinds::boolean()};
};

/// A normalisation, then a scale gamma and a shift beta.
class NormLayer : public DecayingLayer {
 protected:
  Tensor gamma(Pass& pass, const Dims& shape) const {
    return pass.weight(
        {.name = "gamma", .shape = shape, .initializer = *gammaInitializer_, .decay = *weightDecay});
  }
  Tensor beta(Pass& pass, const Dims& shape) const {
    return pass.weight(
        {.name = "beta", .shape = shape, .initializer = *betaInitializer_, .decay = *biasDecay});
  }

  Property<double> epsilon{this, "epsilon", "0.001", "Added to the variance.",
                           kinds::number(0, kinds::unbounded, kinds::Ends::high)};

 private:
  Property<std::string> gammaInitializer_{this, "gamma_initializer", "ones", "How gamma starts.",
                                          initializerKind()};
  Property<std::string> betaInitializer_{this, "beta_initializer", "zeros", "How beta starts.",
                                         initializerKind()};
};

}  // namespace trestle
