#include "graph/ops/shape.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"

namespace trestle {
namespace {

/// Possible when each run of axes that the new shape merges is contiguous.
std::optional<ViewLayout> reshapeView(const Dims& shape, const Dims& strides, const Attrs& attrs) {
  const Dims& target = attrs.dims("shape");
  Dims result = denseStrides(target);
  if (shape.count() == 0) return ViewLayout{result};
  int source = shape.size() - 1;
  int64_t available = 1;  // Elements not yet handed out of the contiguous run taken so far,
  int64_t stride = 1;     // and the distance between them.
  for (int axis = target.size() - 1; axis >= 0; --axis) {
    for (; available % target[axis] != 0; --source) {
      if (shape[source] == 1) continue;
      if (available == 1) stride = strides[source];
      if (strides[source] != stride * available) return std::nullopt;
      available *= shape[source];
    }
    result[axis] = stride;
    stride *= target[axis];
    available /= target[axis];
  }
  return ViewLayout{result};
}

const Op reshapeOp{
    .name = "reshape",
    .gradient = [](const Backward& b) -> Tensors { return {reshape(b.upstream[0], b.inputs[0].shape())}; },
    .view = reshapeView,
};

Dims reorder(const Dims& values, const Dims& axes) {
  Dims result;
  for (const int64_t axis : axes) result.push_back(values[axis]);
  return result;
}

const Op permuteOp{
    .name = "permute",
    .gradient = [](const Backward& b) -> Tensors {
      const Dims& axes = b.attrs.dims("axes");
      Dims inverse = axes;
      for (int i = 0; i < axes.size(); ++i) inverse[axes[i]] = i;
      return {permute(b.upstream[0], inverse)};
    },
    .view =
        [](const Dims&, const Dims& strides, const Attrs& attrs) {
          return std::optional(ViewLayout{reorder(strides, attrs.dims("axes"))});
        },
};

Tensors concatGradient(const Backward& backward) {
  const auto axis = static_cast<int>(backward.attrs.integer("axis"));
  Tensors parts;
  int64_t start = 0;
  for (const Tensor& input : backward.inputs) {
    parts.push_back(cast(slice(backward.upstream[0], axis, start, start + input.size(axis)), input.dtype()));
    start += input.size(axis);
  }
  return parts;
}

}  // namespace

const Op sliceOp{
    .name = "slice",
    .gradient = [](const Backward& b) -> Tensors {
      const auto axis = static_cast<int>(b.attrs.integer("axis"));
      const auto start = static_cast<double>(b.attrs.integer("start"));
      const Tensor index = mapAs({DType::i64, {b.upstream[0].size(axis)}},
                                 [&] { return position({b.attrs.integer("step")}) + start; });
      return {scatterAdd(b.upstream[0], index, axis, b.inputs[0].size(axis))};
    },
    .view =
        [](const Dims&, const Dims& strides, const Attrs& attrs) {
          const int64_t axis = attrs.integer("axis");
          return std::optional(ViewLayout{strides.with(axis, strides[axis] * attrs.integer("step")),
                                          strides[axis] * attrs.integer("start")});
        },
};

const Op concatOp{.name = "concat", .gradient = concatGradient};

int checkAxis(std::string_view op, const Tensor& x, int64_t axis) {
  if (axis < -x.rank() || axis >= x.rank())
    throw InputError("{}: {} has no axis {}", op, toString(x.type()), axis);
  return static_cast<int>(axis < 0 ? axis + x.rank() : axis);
}

Tensor reshape(const Tensor& x, const Dims& shape) {
  if (shape == x.shape()) return x;
  if (shape.count() != x.count()) {
    throw InputError("reshape: {} has {} elements but {} has {}", toString(x.shape()), x.count(),
                     toString(shape), shape.count());
  }
  return makeNode(reshapeOp, {x}, {{"shape", shape}}, {{x.dtype(), shape}})[0];
}

Tensor permute(const Tensor& x, const Dims& axes) {
  if (!std::ranges::is_permutation(axes, allAxes(x.rank()))) {
    throw InputError("permute: {} does not name each axis of {} once", toString(axes), toString(x.type()));
  }
  if (axes == allAxes(x.rank())) return x;
  return makeNode(permuteOp, {x}, {{"axes", axes}}, {{x.dtype(), reorder(x.shape(), axes)}})[0];
}

Tensor transpose(const Tensor& x) {
  const int rows = checkAxis("transpose", x, -2);
  return permute(x, allAxes(x.rank()).with(rows, rows + 1).with(rows + 1, rows));
}

Tensor slice(const Tensor& x, int axis, int64_t start, int64_t stop, int64_t step) {
  axis = checkAxis("slice", x, axis);
  if (start < 0 || start > stop || stop > x.size(axis) || step < 1) {
    throw InputError("slice: {}:{}:{} is not a range along axis {} of {}", start, stop, step, axis,
                     toString(x.type()));
  }
  const Dims shape = x.shape().with(axis, (stop - start + step - 1) / step);
  if (shape == x.shape()) return x;
  return makeNode(sliceOp, {x}, {{"axis", int64_t{axis}}, {"start", start}, {"step", step}},
                  {{x.dtype(), shape}})[0];
}

Tensor concat(const Tensors& parts, int axis) {
  if (parts.empty()) throw InputError("concat: there is nothing to join");
  axis = checkAxis("concat", parts[0], axis);
  TensorType type{parts[0].dtype(), parts[0].shape().with(axis, 0)};
  for (const Tensor& part : parts) {
    if (part.rank() != type.shape.size() || part.shape().with(axis, 0) != type.shape.with(axis, 0)) {
      throw InputError("concat: {} and {} differ on more than axis {}", toString(parts[0].shape()),
                       toString(part.shape()), axis);
    }
    type = {promote(type.dtype, part.dtype()), type.shape.with(axis, type.shape[axis] + part.size(axis))};
  }
  return parts.size() == 1 ? parts[0] : makeNode(concatOp, parts, {{"axis", int64_t{axis}}}, {type})[0];
}

}  // namespace trestle
