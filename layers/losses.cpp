#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/softmax.h"
#include "layers/loss.h"

namespace trestle {
namespace {

Tensor totalOver(const Tensor& terms, int64_t count) {
  return sumAll(terms) * (1 / static_cast<double>(count));
}

class MeanSquaredError final : public Loss {
  Tensor loss(const Tensor& x, const Tensor& label) const override {
    return totalOver(map([](Scalar x, Scalar t) { return (x - t) * (x - t); }, x, label), x.count());
  }
};

class Huber final : public Loss {
  Property<double> delta_{this, "delta", "1", "The error at which the square gives way to a straight line.",
                          kinds::number(0, kinds::unbounded, kinds::Ends::high)};

  Tensor loss(const Tensor& x, const Tensor& label) const override {
    const auto term = [&](Scalar x, Scalar t) {
      return select(abs(x - t) < *delta_, (x - t) * (x - t) / 2, *delta_ * (abs(x - t) - *delta_ / 2));
    };
    return totalOver(map(term, x, label), x.count());
  }
};

class CrossSoftmax final : public Loss {
  Property<double> smoothing_{this, "label_smoothing", "0",
                              "The share of each label that is spread evenly over the classes.",
                              kinds::number(0, 1, kinds::Ends::low)};
  Property<std::vector<double>> classWeights_{
      this, "class_weights", unset,
      "Multiplies each class's term. The sum is still divided by the batch size.",
      kinds::listOf(kinds::number(0))};

  Tensor targets(const Tensor& label) const {
    const int64_t classes = label.size(3);
    Tensor smooth = *smoothing_ == 0
                        ? label
                        : map(
                              [&](Scalar t) {
                                return t * (1 - *smoothing_) + *smoothing_ / static_cast<double>(classes);
                              },
                              label);
    if (!classWeights_.has()) return smooth;
    if (std::ssize(*classWeights_) != classes)
      throw classWeights_.error(fmt::format("expected one for each of the {} classes", classes));
    return smooth * mapAs({DType::f32, {classes}}, [&] {
             Scalar weight = Scalar(classWeights_->back()).to(DType::f32);
             for (int64_t i = 0; i + 1 < classes; ++i)
               weight = select(equal(indexAlong(-1), static_cast<double>(i)), (*classWeights_)[i], weight);
             return weight;
           });
  }

  std::string link() const override { return "softmax"; }

  Tensor loss(const Tensor& x, const Tensor& label) const override {
    if (x.size(3) == 1) {
      throw InputError(
          "softmax runs over W, which is 1 in {}, so nothing could be learnt; flatten first, or use sigmoid "
          "for a single output",
          sampleText(x));
    }
    return totalOver(crossEntropy(x, targets(label)), x.size(0));
  }
};

class CrossSigmoid final : public Loss {
  std::string link() const override { return "sigmoid"; }

  Tensor loss(const Tensor& x, const Tensor& label) const override {
    return totalOver(
        map([](Scalar x, Scalar t) { return maximum(x, 0) - x * t + log1p(exp(-abs(x))); }, x, label),
        x.count());
  }
};

/// 1, with the gradient of the sum of its input.
const Op constantDerivativeOp{
    .name = "constant_derivative",
    .definition = [](const Tensors& in,
                     const Attrs& /*attrs*/) { return Tensors{full({in[0].dtype(), {}}, 1)}; },
    .gradient =
        [](const Backward& backward) {
          return Tensors{broadcastTo(backward.upstream[0], backward.inputs[0].shape())};
        }};

class ConstantDerivative final : public Loss {
  Tensor loss(const Tensor& x, const Tensor& /*label*/) const override {
    const ShareScope* scope = ShareScope::current();
    if (scope == nullptr) return apply(constantDerivativeOp, {x})[0];
    // A step weighs each rank's loss as a mean over its samples, but this one's gradient is that of a sum.
    const double shares =
        static_cast<double>(scope->share.samples) / static_cast<double>(scope->share.held());
    return apply(constantDerivativeOp, {x * shares})[0];
  }
};

const bool registered =
    layerTypes().add<ConstantDerivative>("constant_derivative",
                                         "Loss: always 1, with a derivative of 1 for every input, to check "
                                         "gradients with. Outputs its input.") &&
    layerTypes().add<MeanSquaredError>("mse", "Loss: the mean of the squared errors. Outputs its input.") &&
    layerTypes().add<Huber>(
        "huber",
        "Loss: the mean of half the squared errors, growing only linearly past delta. Outputs its input.") &&
    layerTypes().add<CrossSoftmax>("cross_softmax",
                                   "Loss: cross-entropy of logits over W, summed over C and H and averaged "
                                   "over the batch. Outputs probabilities.") &&
    layerTypes().add<CrossSigmoid>("cross_sigmoid",
                                   "Loss: the mean binary cross-entropy of logits. Outputs probabilities.");

}  // namespace
}  // namespace trestle
