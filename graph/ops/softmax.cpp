#include "graph/ops/softmax.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

struct Exponentials {
  explicit Exponentials(const Tensor& x)
      : shifted(x - max(x, {-1})),
        terms(map([](Scalar x) { return exp(x); }, shifted)),
        total(sum(terms, {-1})) {
    if (!isFloat(x.dtype())) throw InputError("needs floats, not {}", toString(x.type()));
  }
  Tensor shifted;
  Tensor terms;
  Tensor total;
};

}  // namespace

const Op softmaxOp{
    .name = "softmax",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const Exponentials e(in[0]);
      return {mapAs(in[0].type(), std::divides(), e.terms, e.total)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      const Tensor& y = b.outputs[0];
      const Tensor& g = b.upstream[0];
      const Tensor inner = sum(mapAs({computeType(y.dtype()), y.shape()}, std::multiplies(), g, y), {-1});
      return {mapAs(y.type(), [](Scalar y, Scalar g, Scalar inner) { return y * (g - inner); }, y, g, inner)};
    },
};

const Op crossEntropyOp{
    .name = "cross_entropy",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      if (in[0].shape() != in[1].shape()) {
        throw InputError("the logits are {} but the targets are {}", toString(in[0].shape()),
                         toString(in[1].shape()));
      }
      const Exponentials e(in[0]);
      const Tensor logTotal = map([](Scalar total) { return log(total); }, e.total);
      // A class masked with a logit of -infinity adds nothing unless it is the target.
      const auto term = [](Scalar shifted, Scalar target, Scalar logTotal) {
        return select(shifted < -3e38, select(target, HUGE_VAL, logTotal * 0), target * (logTotal - shifted));
      };
      return {sum(mapAs(e.shifted.type(), term, e.shifted, in[1], logTotal), {-1}), e.terms / e.total};
    },
    .gradient = [](const Backward& b) -> Tensors {
      if (b.upstream[1] || b.wanted[1]) return {};
      const Tensor& targets = b.inputs[1];
      const auto formula = [](Scalar p, Scalar target, Scalar mass, Scalar g) {
        return g * (p * mass - target);
      };
      return {mapAs(b.inputs[0].type(), formula, b.outputs[1], targets, sum(targets, {-1}), b.upstream[0])};
    },
};

Tensor softmax(const Tensor& x) { return apply(softmaxOp, {x})[0]; }
Tensor crossEntropy(const Tensor& logits, const Tensor& targets) {
  return apply(crossEntropyOp, {logits, targets})[0];
}

}  // namespace trestle
