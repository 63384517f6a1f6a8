#include "graph/ops/reduce.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Tensors reduceGradient(const Backward& backward) {
  const Tensor& x = backward.inputs[0];
  const Tensor& g = backward.upstream[0];
  if (static_cast<Prim>(backward.attrs.integer("combine")) == Prim::add)
    return {mapAs(x.type(), std::identity(), g)};
  // Ties share the gradient.
  const Tensor& y = backward.outputs[0];
  const Tensor ties = sum(map(equal, x, y), backward.attrs.dims("axes"));
  return {mapAs(
      x.type(), [](Scalar x, Scalar y, Scalar share) { return select(equal(x, y), share, 0); }, x, y,
      g / ties)};
}

}  // namespace

const Op reduceOp{.name = "reduce", .gradient = reduceGradient};

Tensor reduce(Prim combine, const Tensor& x, const Dims& axes) {
  TensorType type{computeType(x.dtype()), x.shape()};
  for (const int64_t axis : axes) type.shape[checkAxis("reduce", x, axis)] = 1;
  if (x.count() == 0) {
    if (combine != Prim::add && type.shape.count() > 0) {
      throw InputError("reduce: {} has no {} along {}", toString(x.type()), info(combine).name,
                       toString(axes));
    }
    return full(type, 0);
  }
  Dims reduced;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (type.shape[axis] != x.size(axis)) reduced.push_back(axis);
  }
  if (reduced.empty()) return cast(x, type.dtype);
  return makeNode(reduceOp, {x}, {{"combine", static_cast<int64_t>(combine)}, {"axes", reduced}}, {type})[0];
}

int64_t reducedCount(const Dims& shape, const Dims& axes) {
  Dims sizes = Dims::filled(shape.size(), 1);
  for (const int64_t axis : axes) sizes[axis] = shape[axis];
  return sizes.count();
}

Tensor mean(const Tensor& x, const Dims& axes) {
  const Tensor total = sum(x, axes);
  return total * (1 / static_cast<double>(reducedCount(x.shape(), axes)));
}

Tensor sumAll(const Tensor& x) { return reshape(sum(x, allAxes(x.rank())), {}); }

Tensor sumTo(const Tensor& x, const TensorType& type) {
  Dims axes;
  for (int axis = -x.rank(); axis < 0; ++axis) {
    if (axis < -type.shape.size() || type.shape[axis] != x.size(axis)) axes.push_back(axis);
  }
  return reshape(cast(axes.empty() ? x : sum(x, axes), type.dtype), type.shape);
}

Tensor argmax(const Tensor& x) {
  const Tensor best = max(x, {-1});
  const auto last = static_cast<double>(x.size(-1) - 1);
  const auto candidate = [&](Scalar x, Scalar best) {
    return select(equal(x, x), select(equal(x, best), indexAlong(-1), last), indexAlong(-1));  // A NaN wins.
  };
  return min(mapAs({DType::i64, x.shape()}, candidate, x, best), {-1});
}

}  // namespace trestle
