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
    return product(pass, x, {.prefix = role + "_", .width = width, .deviation = deviation});
  }
  Tensor dense(Pass& pass, const std::string& role, const Tensor& x, int64_t width,
               const Property<double>& deviation, bool biased = true) const {
    return product(pass, x,
                   {role + "_", width, deviation.has() ? std::optional(*deviation) : std::nullopt, biased});
  }

  struct Product {
    /// Of the names of its weights.
    std::string prefix;
    int64_t width = 0;
    std::optional<double> deviation;
    bool biased = true;
    bool frozen = false;
  };
  virtual Tensor product(Pass& pass, const Tensor& x, Product how) const {
    WeightSpec matrix = weightSpec(how.prefix + "weight", {1, 1, x.size(3), how.width});
    WeightSpec offset = biasSpec(how.prefix + "bias", {1, 1, 1, how.width});
    if (how.deviation) {
      matrix.initializer = "normal";
      matrix.scale = *how.deviation;
    }
    matrix.frozen = offset.frozen = how.frozen;
    const Tensor y = matmul(x, pass.weight(matrix));
    return how.biased ? plus(y, bias(pass, offset)) : y;
  }

 private:
  Property<std::string> weightInitializer_{this, "weight_initializer", "xavier_uniform",
                                           "How the weight starts.", initializerKind()};
  Property<double> weightStd_{this, "weight_std", unset,
                              "If set, it starts normal with this deviation instead.", kinds::number(0)};
  Property<std::string> biasInitializer_{this, "bias_initializer", "zeros", "How the bias starts.",
                                         initializerKind()};
  Property<bool> disableBias_{this, "disable_bias", "false", "Leaves the bias out.", kinds::boolean()};
  Property<bool> keepZeros_{this, "keep_zeros", "false",
                            "Values of its matrices or filters that are 0 stay 0 in training.",
                            kinds::boolean()};
  Property<std::string> regularizer_{
      this, "weight_regularizer", "none",
      "l2norm adds constant / 2 times the weight's sum of squares to the loss.",
      kinds::oneOf({"none", "l2norm"})};
  Property<double> regularizerConstant_{this, "weight_regularizer_constant", "1",
                                        "The regularizer's constant.", kinds::number(0)};
  Property<bool> print_{this, "print", "false", "Has no effect; accepted for nntrainer's files.",
                        kinds::boolean()};
};

/// One whose products can each have a LoRA adapter.
class AdaptableLayer : public WeightedLayer {
 protected:
  bool isAdapted() const { return loraRank_.has(); }

  Tensor product(Pass& pass, const Tensor& x, Product how) const final {
    if (loraAlpha_.has() && !isAdapted()) loraRank_.throwMissing();
    how.frozen = isAdapted();
    Tensor y = WeightedLayer::product(pass, x, how);
    if (!isAdapted()) return y;

    WeightSpec down = weightSpec(how.prefix + "lora_a", {1, 1, x.size(3), *loraRank_});
    WeightSpec up = weightSpec(how.prefix + "lora_b", {1, 1, *loraRank_, how.width});
    down.initializer = "zeros";
    up.initializer = "lecun_normal";
    up.scale = 1;
    const Tensor narrow = matmul(x, pass.weight(down));
    const auto rank = static_cast<double>(*loraRank_);
    return y + matmul(narrow, pass.weight(up)) * (loraAlpha_.valueOr(rank) / rank);
  }

 private:
  Property<int64_t> loraRank_{this, "lora_rank", unset,
                              "Freezes each weight and bias, and trains an added product of this rank.",
                              kinds::integer(1)};
  Property<double> loraAlpha_{this, "lora_alpha", unset, "Scales that product by this over the rank.",
                              kinds::number(0, kinds::unbounded, kinds::Ends::high)};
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
