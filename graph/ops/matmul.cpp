#include "graph/ops/matmul.h"

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Dims batchOf(const Tensor& x) { return x.shape().slice(0, x.rank() - 2); }

Tensor stackRows(const Tensor& x) { return reshape(x, {x.shape().with(-1, 1).count(), x.size(-1)}); }

Tensors matmulGradient(const Backward& backward) {
  const Tensor& a = backward.inputs[0];
  const Tensor& b = backward.inputs[1];
  const Tensor& g = backward.upstream[0];
  const Tensor da = sumTo(matmul(g, transpose(b)), a.type());
  // A weight shared by the whole batch: one tall product instead of a product per sample and a sum.
  if (batchOf(b).count() == 1 && a.count() != a.size(-1))
    return {da, reshape(matmul(transpose(stackRows(a)), stackRows(g)), b.shape())};
  return {da, sumTo(matmul(transpose(a), g), b.type())};
}

Tensor withRank(const Tensor& x, int rank) {
  Dims shape = Dims::filled(rank - x.rank(), 1);
  for (const int64_t size : x.shape()) shape.push_back(size);
  return reshape(x, shape);
}

/// The sum of products along the last axis, with the others broadcast.
const Op innerOp{
    .name = "inner",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const TensorType type = commonType(in);
      const Tensor terms = mapAs({computeType(type.dtype), type.shape}, std::multiplies(), in[0], in[1]);
      return {squeeze(cast(sum(terms, {-1}), type.dtype), -1)};
    },
};

}  // namespace

const Op matmulOp{.name = "matmul", .gradient = matmulGradient};

Tensor dot(const Tensor& a, const Tensor& b) {
  if (a.rank() != 1 || a.shape() != b.shape())
    throw InputError("dot: needs two vectors of one length, not {} and {}", toString(a.shape()),
                     toString(b.shape()));
  return apply(innerOp, {a, b})[0];
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.rank() == 0 || b.rank() == 0)
    throw InputError("matmul: needs matrices or vectors, not {} and {}", toString(a.type()),
                     toString(b.type()));
  if (a.rank() == 1 && b.rank() == 1) return dot(a, b);
  // A matrix and a vector are bound by memory, which a fused loop reads faster than a product's packing does.
  if (a.rank() == 1 && a.size(0) == b.size(-2))
    return apply(innerOp, {castForProduct(a), castForProduct(transpose(b))})[0];
  if (b.rank() == 1 && a.size(-1) == b.size(0))
    return apply(innerOp, {castForProduct(a), castForProduct(b)})[0];
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.size(-1) != b.size(-2)) {
    throw InputError("matmul: inner sizes differ: {} x {}", toString(a.shape()), toString(b.shape()));
  }
  if (!isFloat(a.dtype()) && !isFloat(b.dtype()))
    return apply(innerOp, {unsqueeze(a, -2), unsqueeze(transpose(b), -3)})[0];
  const Tensor left = castForProduct(a);
  const Tensor right = castForProduct(b);
  TensorType type{arithmeticType(promote(left.dtype(), right.dtype())),
                  broadcastShapes(batchOf(a), batchOf(b))};
  type.shape.push_back(a.size(-2));
  type.shape.push_back(b.size(-1));
  if (a.count() == 0 || type.bytes() == 0) return zerosFrom({a, b}, type);
  const auto operand = [&](const Tensor& x) { return withRank(cast(x, type.dtype), type.shape.size()); };
  // With one term there is nothing to sum. As a map, a weight's gradient for one sample fuses with its
  // update.
  if (a.size(-1) == 1) return operand(left) * operand(right);
  return makeNode(matmulOp, {operand(left), operand(right)}, {}, {type})[0];
}

}  // namespace trestle
