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

class CrossSoftmax final : public Loss {
  std::string link() const override { return "softmax"; }

  Tensor loss(const Tensor& x, const Tensor& label) const override {
    if (x.size(3) == 1) {
      throw InputError(
          "softmax runs over W, which is 1 in {}, so nothing could be learnt; flatten first, or use sigmoid "
          "for a single output",
          toColonString(x.shape().slice(1, 4)));
    }
    return totalOver(crossEntropy(x, label), x.size(0));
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

const bool registered =
    layerTypes().add<MeanSquaredError>("mse", "Loss: the mean of the squared errors. Outputs its input.") &&
    layerTypes().add<CrossSoftmax>("cross_softmax",
                                   "Loss: cross-entropy of logits over W, summed over C and H and averaged "
                                   "over the batch. Outputs probabilities.") &&
    layerTypes().add<CrossSigmoid>("cross_sigmoid",
                                   "Loss: the mean binary cross-entropy of logits. Outputs probabilities.");

}  // namespace
}  // namespace trestle
