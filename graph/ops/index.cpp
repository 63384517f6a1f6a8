#include "graph/ops/index.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

int axisOf(const Backward& backward) { return static_cast<int>(backward.attrs.integer("axis")); }

Tensor indexed(const Op& op, const Tensor& x, const Tensor& index, int axis, int64_t size) {
  if (index.rank() != 1 || isFloat(index.dtype())) {
    throw InputError("{}: the index must be integers along one axis, not {}", op.name,
                     toString(index.type()));
  }
  const TensorType type{x.dtype(), x.shape().with(axis, size)};
  if (x.count() == 0 || type.bytes() == 0) return full(type, 0);
  return makeNode(op, {x, cast(index, DType::i64)}, {{"axis", int64_t{axis}}}, {type})[0];
}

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
  return indexed(scatterAddOp, x, index, axis, size);
}

}  // namespace trestle
