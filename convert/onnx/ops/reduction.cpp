// Ops that combine the elements along axes.
#include <limits>

#include "convert/onnx/ops/ops.h"
#include "graph/ops/scan.h"
#include "graph/ops/softmax.h"

namespace trestle::onnx {
namespace {

Tensor wide(const Tensor& x) { return cast(x, computeType(x.dtype())); }

/// Over nothing, it is the far end of the type's range.
Tensor extreme(Prim combine, const Tensor& x, const Dims& axes) {
  if (x.count() > 0) return reduce(combine, x, axes);
  const ElementType& element = elementType(x.dtype());
  const double size =
      element.dtype == DType::boolean ? 2 : std::ldexp(1, element.bits - (element.isSigned ? 1 : 0));
  const double low = element.isSigned ? -size : 0;
  const double end = combine == Prim::maximum ? low : size - 1;
  const double infinite = combine == Prim::maximum ? -HUGE_VAL : HUGE_VAL;
  return full({x.dtype(), sum(x, axes).shape()}, isFloat(x.dtype()) ? infinite : end);
}

/// Halves each axis until one element is left.
Tensor product(const Tensor& x, const Dims& axes) {
  Tensor y = wide(x);
  for (const int64_t given : axes) {
    const auto axis = static_cast<int>(given);
    if (y.size(axis) == 0) y = full({y.dtype(), y.shape().with(axis, 1)}, 1);
    for (int64_t size = y.size(axis); size > 1; size = y.size(axis)) {
      const int64_t half = size / 2;
      const Tensor pairs = slice(y, axis, 0, half) * slice(y, axis, half, 2 * half);
      y = size % 2 == 0 ? pairs : concat({pairs, slice(y, axis, size - 1, size)}, axis);
    }
  }
  return y;
}

Tensor logSumExp(const Tensor& x, const Dims& axes) {
  const auto finite = [](Scalar top) { return select(abs(top) < HUGE_VAL, top, 0); };
  const Tensor top = map(finite, extreme(Prim::maximum, wide(x), axes)).detach();
  return top + log(sum(exp(x - top), axes));
}

Tensors reduced(const Call& c, Tensor (*combine)(const Tensor& x, const Dims& axes)) {
  const Tensor& x = c[0];
  Dims axes = axesOf(x, c.list(1, "axes"));
  if (axes.empty() && !c.flag("noop_with_empty_axes")) axes = allAxes(x.rank());
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!axes.contains(axis) || c.flag("keepdims", true))
      shape.push_back(axes.contains(axis) ? 1 : x.size(axis));
  }
  return {reshape(cast(combine(x, axes), x.dtype()), shape)};
}

using X = const Tensor&;
using A = const Dims&;
Tensor absoluteSum(X x, A axes) { return sum(abs(x), axes); }
Tensor squareSum(X x, A axes) { return sum(square(wide(x)), axes); }
Tensor length(X x, A axes) { return sqrt(squareSum(x, axes)); }
Tensor logSum(X x, A axes) { return log(sum(x, axes)); }
Tensor total(X x, A axes) { return sum(x, axes); }
Tensor highest(X x, A axes) { return extreme(Prim::maximum, x, axes); }
Tensor lowest(X x, A axes) { return extreme(Prim::minimum, x, axes); }
Tensor average(X x, A axes) {
  if (isFloat(x.dtype())) return mean(x, axes);
  return map([&](Scalar total) { return total / real(reducedCount(x.shape(), axes)); }, sum(x, axes));
}

template <Tensor (*combine)(X, A)>
Tensors reduction(const Call& c) {
  return reduced(c, combine);
}

Tensors placeOfExtreme(const Call& c) {
  const int axis = c.axis(0);
  const bool last = c.flag("select_last_index");
  const Tensor x = last ? flip(c[0], axis) : c[0];
  Tensor y = c.operation.type == "ArgMax" ? argmax(x, axis) : argmin(x, axis);
  if (last) y = x.size(axis) - 1 - y;
  return {c.flag("keepdims", true) ? y : squeeze(y, axis)};
}

Tensors running(const Call& c) {
  const int axis = checkAxis("axis", c[0], convert<int64_t>(c.number(1)));
  const bool sums = c.operation.type == "CumSum";
  const int64_t size = c[0].size(axis);
  const int64_t direction = c.flag("reverse") ? -1 : 1;
  const auto earlier = [&](const Tensor& x, int64_t steps) {
    const Tensor places = counting(size, -steps * direction);
    return where(along(x, axis, (places >= 0) & (places < size)), gather(x, places, axis), sums ? 0 : 1);
  };
  Tensor y = c.flag("exclusive") ? earlier(c[0], 1) : c[0];
  if (sums) y = cumsum(y, axis, direction < 0);
  for (int64_t step = 1; !sums && step < size; step *= 2) y = wide(y) * earlier(y, step);
  return {cast(y, c[0].dtype())};
}

/// Softmax and its kin. Before opset 13 they took the axis and all later ones as one.
Tensors overRows(const Call& c, Tensor (*function)(const Tensor& rows)) {
  const Tensor& x = c[0];
  if (x.count() == 0) return {x};
  const bool flattens = c.importer.opset < 13;
  const int axis = c.axis(flattens ? 1 : -1);
  if (!flattens) return {moveAxis(function(moveAxis(x, axis, -1)), -1, axis)};
  const Dims rows = x.shape().slice(0, axis) + Dims{x.shape().slice(axis, x.rank()).count()};
  return {reshape(function(reshape(x, rows)), x.shape())};
}

Tensor hardmax(const Tensor& x) {
  return mapAs(x.type(), [](Scalar best) { return equal(best, indexAlong(-1)); }, argmax(x));
}

}  // namespace

Tensor logSoftmax(const Tensor& x) {
  const Tensor shifted = x - max(x, {-1}).detach();
  // The maximum's own 1 is kept out of the sum, where it would swallow small terms.
  const Tensor isTop = shifted == 0;
  const Tensor rest = sum(where(isTop, expm1(shifted), exp(shifted)), {-1}) + (sum(isTop, {-1}) - 1);
  return cast(shifted - log1p(rest), x.dtype());
}

Rules reductionRules() {
  return {
      {"ArgMax", placeOfExtreme},
      {"ArgMin", placeOfExtreme},
      {"CumProd", running, 1},
      {"CumSum", running, 1},
      {"Hardmax", [](const Call& c) { return overRows(c, hardmax); }},
      {"LogSoftmax", [](const Call& c) { return overRows(c, logSoftmax); }},
      {"ReduceL1", reduction<absoluteSum>, 1},
      {"ReduceL2", reduction<length>, 1},
      {"ReduceLogSum", reduction<logSum>, 1},
      {"ReduceLogSumExp", reduction<logSumExp>, 1},
      {"ReduceMax", reduction<highest>, 1},
      {"ReduceMean", reduction<average>, 1},
      {"ReduceMin", reduction<lowest>, 1},
      {"ReduceProd", reduction<product>, 1},
      {"ReduceSum", reduction<total>, 1},
      {"ReduceSumSquare", reduction<squareSum>, 1},
      {"Softmax", [](const Call& c) { return overRows(c, softmax); }},
  };
}

}  // namespace trestle::onnx
