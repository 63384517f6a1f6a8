#include "graph/ops/collective.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

thread_local const ShareScope* currentScope = nullptr;

Tensors exchange(const Op& op, const Tensors& inputs, int64_t ranks, bool overlaps) {
  if (inputs.empty()) return {};
  for (const Tensor& x : inputs) {
    if (x.hasValues())
      throw InputError("{} belongs in a model's step; Ranks::sum adds up numbers that are at hand", op.name);
    if (x.count() == 0 || x.dtype() != inputs[0].dtype() || isEncoded(x.dtype()))
      throw InputError("{} cannot exchange {}", op.name, toString(x.type()));
  }
  return apply(op, inputs, {{"ranks", ranks}, {"overlaps", int64_t{overlaps ? 1 : 0}}});
}

Tensor widened(const Tensor& x) { return cast(x, computeType(x.dtype())); }

}  // namespace

const Op allReduceOp{
    .name = "all_reduce",
    .infer = [](const Tensors& in, const Attrs&) { return typesOf(in); },
    .gradient =
        [](const Backward& b) {
          Tensors terms = b.upstream;
          for (size_t i = 0; i < terms.size(); ++i)
            terms[i] = terms[i] ? terms[i] : full(b.inputs[i].type(), 0);
          return allReduce(terms, b.attrs.integer("ranks"));
        },
};

const Op reduceScatterOp{
    .name = "reduce_scatter",
    .infer = [](const Tensors& in, const Attrs&) -> std::vector<TensorType> {
      return {{in[0].dtype(), in[0].shape().slice(1, in[0].rank())}};
    },
    .gradient = [](const Backward& b) { return Tensors{allGather(b.upstream[0], b.attrs.integer("ranks"))}; },
};

const Op allGatherOp{
    .name = "all_gather",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      Dims shape{attrs.integer("ranks")};
      for (const int64_t size : in[0].shape()) shape.push_back(size);
      return {{in[0].dtype(), shape}};
    },
    .gradient =
        [](const Backward& b) { return Tensors{cast(reduceScatter(b.upstream[0]), b.inputs[0].dtype())}; },
};

bool isCollective(const Op* op) { return op == &allReduceOp || op == &reduceScatterOp || op == &allGatherOp; }

Tensors allReduce(Tensors terms, int64_t ranks, bool overlaps) {
  for (Tensor& term : terms) term = widened(term);
  return exchange(allReduceOp, terms, ranks, overlaps);
}

Tensor reduceScatter(const Tensor& rows, bool overlaps) {
  return exchange(reduceScatterOp, {widened(rows)}, rows.size(0), overlaps)[0];
}

Tensor allGather(const Tensor& row, int64_t ranks, bool overlaps) {
  return exchange(allGatherOp, {row}, ranks, overlaps)[0];
}

ShareScope::ShareScope(const Share& share, bool poolsStatistics)
    : share(share), poolsStatistics(poolsStatistics), outer_(std::exchange(currentScope, this)) {}
ShareScope::~ShareScope() { currentScope = outer_; }
const ShareScope* ShareScope::current() { return currentScope; }

Tensor overWholeBatch(const Tensor& sum, bool overlaps) {
  if (currentScope == nullptr) return sum;
  const Share& share = currentScope->share;
  return allReduce({share.count() > 0 ? sum : sum * 0}, share.ranks, overlaps)[0];
}

}  // namespace trestle
