#include "graph/ops/reduce.h"

#include "graph/eager.h"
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

Tensors firstExtreme(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  const int64_t axis = attrs.integer("axis");
  const Tensor best = reduce(attrs.integer("largest") != 0 ? Prim::maximum : Prim::minimum, x, {axis});
  const auto last = static_cast<double>(x.shape()[axis] - 1);
  const auto candidate = [&](Scalar value, Scalar best) {
    const Scalar place = indexAlong(static_cast<int>(axis) - x.rank());
    return select(equal(value, value), select(equal(value, best), place, last), place);  // A NaN wins.
  };
  return {min(mapAs({DType::i64, x.shape()}, candidate, x, best), {axis})};
}

Tensor argExtreme(std::string_view name, const Tensor& x, int axis, bool largest) {
  axis = checkAxis(name, x, axis);
  if (x.size(axis) == 0) throw InputError("{}: axis {} of {} is empty", name, axis, toString(x.type()));
  return apply(argExtremeOp, {x}, {{"axis", int64_t{axis}}, {"largest", static_cast<int64_t>(largest)}})[0];
}

}  // namespace

const Op reduceOp{.name = "reduce", .gradient = reduceGradient};

const Op argExtremeOp{
    .name = "arg_extreme",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      return {{DType::i64, in[0].shape().with(attrs.integer("axis"), 1)}};
    },
    .definition = firstExtreme,
};

Tensor reduce(Prim combine, const Tensor& x, const Dims& axes) {
  TensorType type{computeType(x.dtype()), x.shape()};
  for (const int64_t axis : axes) type.shape[checkAxis("reduce", x, axis)] = 1;
  if (x.count() == 0) {
    if (combine != Prim::add && type.shape.count() > 0) {
      throw InputError("reduce: {} has no {} along {}", toString(x.type()), info(combine).name,
                       toString(axes));
    }
    return zerosFrom({x}, type);
  }
  Dims reduced;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (type.shape[axis] != x.size(axis)) reduced.push_back(axis);
  }
  if (reduced.empty()) return mapAs(type, std::identity(), x);
  if (isEncoded(x.dtype())) return reduce(combine, cast(x, type.dtype), axes);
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

Tensor argmax(const Tensor& x, int axis) { return argExtreme("argmax", x, axis, true); }
Tensor argmin(const Tensor& x, int axis) { return argExtreme("argmin", x, axis, false); }

}  // namespace trestle
