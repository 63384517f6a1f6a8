#include "graph/ops/classes.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

Scalar isClass(Scalar id) { return equal(id, indexAlong(-1)); }

const Op oneHotOp{
    .name = "one_hot",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      if (in[0].rank() == 0 || in[0].size(-1) != 1 || isFloat(in[0].dtype()))
        throw InputError("needs integers whose last axis has size 1, not {}", toString(in[0].type()));
      return {mapAs(
          {static_cast<DType>(attrs.integer("dtype")), in[0].shape().with(-1, attrs.integer("classes"))},
          isClass, in[0])};
    },
};

}  // namespace

const Op classEntropyOp{
    .name = "class_entropy",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const Tensor& logits = in[0];
      const Tensor& ids = in[1];
      if (logits.rank() == 0 || !isFloat(logits.dtype()) || isFloat(ids.dtype()) ||
          ids.shape() != logits.shape().with(-1, 1))
        throw InputError("the logits are {} but the ids are {}", toString(logits.type()),
                         toString(ids.type()));
      const Tensor largest = max(logits, {-1});
      const Tensor total =
          sum(map([](Scalar x, Scalar largest) { return exp(x - largest); }, logits, largest), {-1});
      const auto term = [](Scalar id, Scalar chosen, Scalar largest, Scalar total) {
        return select(id < 0, 0, (largest - chosen) + log(total));
      };
      return {mapAs(largest.type(), term, ids, takeAlong(logits, ids, -1), largest, total),
              map([](Scalar largest, Scalar total) { return largest + log(total); }, largest, total)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      if (b.upstream[1]) return {};
      const auto formula = [](Scalar x, Scalar id, Scalar logTotal, Scalar g) {
        return select(id < 0, 0, g * (exp(x - logTotal) - isClass(id)));
      };
      return {mapAs(b.inputs[0].type(), formula, b.inputs[0], b.inputs[1], b.outputs[1], b.upstream[0])};
    },
};

Tensor oneHot(const Tensor& ids, int64_t classes, DType dtype) {
  return apply(oneHotOp, {ids}, {{"classes", classes}, {"dtype", static_cast<int64_t>(dtype)}})[0];
}

Tensor idsBehind(const Tensor& rows) {
  return rows.node().op == &oneHotOp ? rows.node().inputs[0] : Tensor();
}
Tensor classEntropy(const Tensor& logits, const Tensor& ids) {
  return apply(classEntropyOp, {logits, ids})[0];
}

}  // namespace trestle
