#include "graph/ops/biased_attention.h"

#include "graph/error.h"
#include "graph/ops/attention.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// A bias for each key is one more column of the keys, against a column of ones in the queries. So an
/// engine's kernels for plain attention run.
Tensor withKeyBias(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                   const Tensor& bias) {
  constexpr int64_t added = 8;  // Keeps rows aligned.
  // Finite, or the zeros that kernels pad with would make NaNs of it.
  const double lowest = key.dtype() == DType::f16 ? -6e4 : -1e30;
  const auto extended = [&](const Tensor& x, const Tensor& column) {
    const auto first = [](Scalar number) { return select(equal(indexAlong(-1), 0), number, 0); };
    return concat({x, mapAs({x.dtype(), x.shape().with(3, added)}, first, column)}, 3);
  };
  const Tensor column = transpose(map([&](Scalar b) { return maximum(b / scale, lowest); }, bias));
  const Tensor y =
      attention(extended(query, full({query.dtype(), {}}, 1)), extended(key, column), value, {scale});
  return where(max(bias, {3}) == -HUGE_VAL, 0, y);
}

Tensors define(const Tensors& in, const Attrs& attrs) {
  const Tensor& query = in[0];
  const Tensor& bias = in[3];
  const double scale = attrs.real("scale");
  const bool isByKey = bias.size(1) == 1 && bias.size(2) == 1 && scale > 0 && query.dtype() != DType::f64;
  const Tensor y =
      isByKey ? withKeyBias(query, in[1], in[2], scale, bias)
              : groupProduct(cast(attentionWeights(groupProduct(query, transpose(in[1])) * scale + bias),
                                  query.dtype()),
                             in[2]);
  return {cast(y, query.dtype())};
}

}  // namespace

const Op biasedAttentionOp{.name = "biased_attention", .definition = define};

Tensor biasedAttention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                       const Tensor& bias, bool trains) {
  // Plain attention checks the three operands, and settles their type.
  Tensors inputs = attention(query, key, value, {scale}).node().inputs;
  const Dims scores = query.shape().with(3, key.size(2));
  if (bias.rank() != 4 || broadcastShapes(bias.shape(), scores) != scores)
    throw InputError("the mask {} does not fit the scores {}", toString(bias.shape()), toString(scores));
  inputs.push_back(expand(cast(bias, computeType(inputs[0].dtype())), bias.shape().with(3, scores[3])));
  const Attrs attrs{{"scale", scale}};
  return (trains ? define(inputs, attrs) : apply(biasedAttentionOp, inputs, attrs))[0];
}

Tensor groupProduct(const Tensor& x, const Tensor& w) {
  const int64_t groups = w.size(1);
  if (groups == 0) throw InputError("there are no key heads in {}", toString(w.shape()));
  const Tensor y = matmul(reshape(x, {x.size(0), groups, x.size(1) / groups * x.size(2), x.size(3)}), w);
  return reshape(y, x.shape().with(3, w.size(3)));
}

Tensor attentionWeights(const Tensor& scores) {
  const auto finite = [](Scalar top) { return select(equal(top, -HUGE_VAL), 0, top); };
  const Tensor terms = exp(scores - map(finite, max(scores, {-1})).detach());
  const Tensor total = map([](Scalar total) { return select(equal(total, 0), 1, total); }, sum(terms, {-1}));
  return mapAs(scores.type(), std::divides(), terms, total);
}

}  // namespace trestle
