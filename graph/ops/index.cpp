#include "graph/ops/index.h"

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"
#include "graph/ops/sort.h"

namespace trestle {
namespace {

int axisOf(const Backward& backward) { return static_cast<int>(backward.attrs.integer("axis")); }

Tensor indexed(const Op& op, const Tensor& x, const Tensor& index, int axis, int64_t size) {
  if (index.rank() != 1 || isFloat(index.dtype())) {
    throw InputError("{}: the index must be integers along one axis, not {}", op.name,
                     toString(index.type()));
  }
  const TensorType type{x.dtype(), x.shape().with(axis, size)};
  if (x.count() == 0 || type.bytes() == 0) return zerosFrom({x}, type);
  return makeNode(op, {x, cast(index, DType::i64)}, {{"axis", int64_t{axis}}}, {type})[0];
}

/// For each of `size` places, the last entry of the index that names it, or -1. Summing is the only way to
/// scatter, so the earlier entries are dropped first.
Tensor lastEntries(const Tensor& index, int64_t size) {
  const Sorted sorted = sort(index);
  const Tensor next = concat({slice(sorted.values, 0, 1, index.count()), full({DType::i64, {1}}, -1)});
  const Tensor places = map([](Scalar place, Scalar next) { return select(equal(place, next), -1, place); },
                            sorted.values, next);
  return scatterAdd(sorted.indices + 1, places, 0, size) - 1;
}

const Op putOp{
    .name = "put",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Tensor& x = in[0];
      const auto axis = static_cast<int>(attrs.integer("axis"));
      if (in[1].rank() != 1 || in[2].shape() != x.shape().with(axis, in[1].count())) {
        throw InputError("{} values at {} positions do not fit {}", toString(in[2].shape()),
                         toString(in[1].shape()), toString(x.shape()));
      }
      if (in[1].count() == 0) return {copy(x)};
      const Tensor sources = lastEntries(cast(in[1], DType::i64), x.size(axis));
      const auto choose = [](Scalar source, Scalar given, Scalar old) {
        return select(source < 0, old, given);
      };
      return {mapAs(x.type(), choose, reshape(sources, Dims::filled(x.rank(), 1).with(axis, x.size(axis))),
                    gather(cast(in[2], x.dtype()), sources, axis), x)};
    },
};

}  // namespace

const Op gatherOp{
    .name = "gather",
    .gradient = [](const Backward& b) -> Tensors {
      return {scatterAdd(b.upstream[0], b.inputs[1], axisOf(b), b.inputs[0].size(axisOf(b)))};
    },
};

const Op scatterAddOp{
    .name = "scatter_add",
    .gradient = [](const Backward& b) -> Tensors { return {gather(b.upstream[0], b.inputs[1], axisOf(b))}; },
};

Tensor gather(const Tensor& x, const Tensor& index, int axis) {
  return indexed(gatherOp, x, index, checkAxis("gather", x, axis), index.count());
}

Tensor put(const Tensor& x, const Tensor& index, const Tensor& values, int axis) {
  return apply(putOp, {x, index, values}, {{"axis", int64_t{checkAxis("put", x, axis)}}})[0];
}

Tensor takeAlong(const Tensor& x, const Tensor& index, int axis) {
  axis = checkAxis("take_along", x, axis);
  if (index.rank() != x.rank())
    throw InputError("take_along: the index {} does not fit {}", toString(index.shape()),
                     toString(x.shape()));
  const Dims shape = x.shape().with(axis, index.size(axis));
  const Dims strides = denseStrides(x.shape());
  const Tensor flat = mapAs(
      {DType::i64, shape},
      [&](Scalar given) {
        const Scalar place = given.to(DType::i64);
        const Scalar inside = (place >= 0) & (place < static_cast<double>(x.size(axis)));
        return select(inside, position(strides.with(axis, 0)) + place * static_cast<double>(strides[axis]),
                      -1);
      },
      index);
  return reshape(gather(reshape(x, {x.count()}), reshape(flat, {flat.count()}), 0), shape);
}

Tensor scatterAdd(const Tensor& x, const Tensor& index, int axis, int64_t size) {
  axis = checkAxis("scatter_add", x, axis);
  if (index.count() != x.size(axis)) {
    throw InputError("scatter_add: {} positions for axis {} of {}", index.count(), axis, toString(x.type()));
  }
  if (!isEncoded(x.dtype())) return indexed(scatterAddOp, x, index, axis, size);
  return cast(scatterAdd(cast(x, computeType(x.dtype())), index, axis, size), x.dtype());
}

}  // namespace trestle
