#include "graph/ops/scan.h"

#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

int axisOf(const Attrs& attrs) { return static_cast<int>(attrs.integer("axis")); }
bool isReversed(const Attrs& attrs) { return attrs.integer("reverse") != 0; }

/// Each round doubles how far back the sums reach. A gather gives zeros past the ends.
Tensors sumByDoubling(const Tensors& inputs, const Attrs& attrs) {
  const int axis = axisOf(attrs);
  const int64_t size = inputs[0].size(axis);
  Tensor sums = cast(inputs[0], computeType(inputs[0].dtype()));
  for (int64_t reach = 1; reach < size; reach *= 2) {
    const auto shift = static_cast<double>(isReversed(attrs) ? reach : -reach);
    sums = sums + gather(sums, mapAs({DType::i64, {size}}, [&] { return indexAlong(-1) + shift; }), axis);
  }
  return {cast(sums, inputs[0].dtype())};
}

}  // namespace

const Op cumsumOp{
    .name = "cumsum",
    .infer = [](const Tensors& inputs, const Attrs&) { return typesOf(inputs); },
    .definition = sumByDoubling,
    .gradient = [](const Backward& b) -> Tensors {
      return {cumsum(b.upstream[0], axisOf(b.attrs), !isReversed(b.attrs))};
    },
};

Tensor cumsum(const Tensor& x, int axis, bool reverse) {
  axis = checkAxis("cumsum", x, axis);
  const DType result = isFloat(x.dtype()) ? x.dtype() : DType::i64;
  if (x.count() == 0 || x.size(axis) == 1) return result == x.dtype() ? copy(x) : cast(x, result);
  const DType stored = result == DType::f16 || result == DType::bf16 ? result : computeType(result);
  const Attrs attrs{{"axis", int64_t{axis}}, {"reverse", int64_t{reverse ? 1 : 0}}};
  return cast(apply(cumsumOp, {cast(x, stored)}, attrs)[0], result);
}

}  // namespace trestle
