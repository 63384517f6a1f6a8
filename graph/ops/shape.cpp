#include "graph/ops/shape.h"

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"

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

// The next two have definitions, so kernels never meet their strides.

const Op flipOp{
    .name = "flip",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const auto axis = static_cast<int>(attrs.integer("axis"));
      const int64_t size = in[0].size(axis);
      const auto backwards = [&] { return static_cast<double>(size - 1) - position({1}); };
      return {gather(in[0], mapAs({DType::i64, {size}}, backwards), axis)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      return {flip(b.upstream[0], static_cast<int>(b.attrs.integer("axis")))};
    },
    .view =
        [](const Dims& shape, const Dims& strides, const Attrs& attrs) {
          const int64_t axis = attrs.integer("axis");
          return std::optional(
              ViewLayout{strides.with(axis, -strides[axis]), strides[axis] * (shape[axis] - 1)});
        },
};

const Op expandOp{
    .name = "expand",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      return {broadcastTo(in[0], attrs.dims("shape"))};
    },
    .gradient = [](const Backward& b) -> Tensors { return {sumTo(b.upstream[0], b.inputs[0].type())}; },
    .view =
        [](const Dims& shape, const Dims& strides, const Attrs& attrs) {
          return std::optional(ViewLayout{broadcastStrides(shape, strides, attrs.dims("shape"))});
        },
};

Tensors defineSplit(const Tensors& in, const Attrs& attrs) {
  Tensors parts;
  int64_t start = 0;
  for (const int64_t size : attrs.dims("sizes")) {
    parts.push_back(slice(in[0], static_cast<int>(attrs.integer("axis")), start, start + size));
    start += size;
  }
  if (start != in[0].shape()[attrs.integer("axis")])
    throw InputError("the sizes {} do not add up to an axis of {}", toString(attrs.dims("sizes")),
                     toString(in[0].type()));
  return parts;
}

const Op splitOp{
    .name = "split",
    .definition = defineSplit,
    .gradient = [](const Backward& b) -> Tensors {
      Tensors parts = b.upstream;
      for (size_t i = 0; i < parts.size(); ++i) parts[i] = parts[i] ? parts[i] : full(b.outputs[i].type(), 0);
      return {concat(parts, static_cast<int>(b.attrs.integer("axis")))};
    },
};

Tensors defineStack(const Tensors& in, const Attrs& attrs) {
  const auto axis = static_cast<int>(attrs.integer("axis"));
  Tensors raised;
  for (const Tensor& part : in) {
    if (part.shape() != in[0].shape())
      throw InputError("{} and {} differ", toString(in[0].shape()), toString(part.shape()));
    raised.push_back(unsqueeze(part, axis));
  }
  return {concat(raised, axis)};
}

/// An op, so that eager code makes no view of each part.
const Op stackOp{.name = "stack", .definition = defineStack};

Tensor view(const Op& op, const Tensor& x, Attrs attrs, const Dims& shape) {
  if (x.hasValues()) return viewNow(op, x, std::move(attrs), shape);
  return makeNode(op, {x}, std::move(attrs), {{x.dtype(), shape}})[0];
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
  if (std::ranges::count(shape, -1) == 1) {
    const int64_t open = std::ranges::find(shape, -1) - shape.begin();
    const int64_t known = shape.with(open, 1).count();
    if (known == 0 || x.count() % known != 0)
      throw InputError("reshape: no size for the -1 in {} fits {}", toString(shape), toString(x.shape()));
    return reshape(x, shape.with(open, x.count() / known));
  }
  if (shape.count() != x.count()) {
    throw InputError("reshape: {} has {} elements but {} has {}", toString(x.shape()), x.count(),
                     toString(shape), shape.count());
  }
  return view(reshapeOp, x, {{"shape", shape}}, shape);
}

Tensor permute(const Tensor& x, const Dims& axes) {
  Dims order = axes;
  for (int64_t& axis : order) axis += axis < 0 ? x.rank() : 0;
  if (!std::ranges::is_permutation(order, allAxes(x.rank()))) {
    throw InputError("permute: {} does not name each axis of {} once", toString(axes), toString(x.type()));
  }
  if (order == allAxes(x.rank())) return x;
  return view(permuteOp, x, {{"axes", order}}, reorder(x.shape(), order));
}

Tensor transpose(const Tensor& x) { return transpose(x, -2, -1); }

Tensor transpose(const Tensor& x, int axis, int other) {
  Dims axes = allAxes(x.rank());
  std::swap(axes[checkAxis("transpose", x, axis)], axes[checkAxis("transpose", x, other)]);
  return permute(x, axes);
}

Tensor squeeze(const Tensor& x) { return reshape(x, squeeze(x.shape())); }

Tensor squeeze(const Tensor& x, int axis) {
  axis = checkAxis("squeeze", x, axis);
  if (x.size(axis) != 1)
    throw InputError("squeeze: axis {} of {} is not of size 1", axis, toString(x.type()));
  Dims shape = x.shape().slice(0, axis);
  for (int later = axis + 1; later < x.rank(); ++later) shape.push_back(x.size(later));
  return reshape(x, shape);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  if (axis < -x.rank() - 1 || axis > x.rank())
    throw InputError("unsqueeze: {} has no place for an axis {}", toString(x.type()), axis);
  Dims shape = x.shape();
  shape.push_back(1);
  std::rotate(axis < 0 ? shape.end() + axis : shape.begin() + axis, shape.end() - 1, shape.end());
  return reshape(x, shape);
}

Tensor expand(const Tensor& x, const Dims& shape) {
  Dims target = shape;
  bool fits = shape.size() >= x.rank();
  for (int axis = -x.rank(); fits && axis < 0; ++axis) {
    if (target[axis] == -1) target[axis] = x.size(axis);
    fits = x.size(axis) == 1 || x.size(axis) == target[axis];
  }
  if (!fits) throw InputError("expand: {} does not broadcast to {}", toString(x.shape()), toString(shape));
  if (target.count() == x.count()) return reshape(x, target);
  return view(expandOp, x, {{"shape", target}}, target);
}

Tensor flip(const Tensor& x, int axis) {
  axis = checkAxis("flip", x, axis);
  return x.size(axis) < 2 ? x : view(flipOp, x, {{"axis", int64_t{axis}}}, x.shape());
}

Tensor slice(const Tensor& x, int axis, int64_t start, int64_t stop, int64_t step) {
  axis = checkAxis("slice", x, axis);
  if (start < 0 || start > stop || stop > x.size(axis) || step < 1) {
    throw InputError("slice: {}:{}:{} is not a range along axis {} of {}", start, stop, step, axis,
                     toString(x.type()));
  }
  step = std::min(step, std::max<int64_t>(stop - start, 1));
  const Dims shape = x.shape().with(axis, divideUp(stop - start, step));
  if (shape == x.shape()) return x;
  return view(sliceOp, x, {{"axis", int64_t{axis}}, {"start", start}, {"step", step}}, shape);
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
  if (parts.size() == 1) return mapAs(type, std::identity(), parts[0]);
  Tensors operands = parts;
  for (Tensor& part : operands) part = isEncoded(part.dtype()) ? cast(part, type.dtype) : part;
  return makeNode(concatOp, operands, {{"axis", int64_t{axis}}}, {type})[0];
}

Tensors split(const Tensor& x, const Dims& sizes, int axis) {
  const Attrs attrs{{"sizes", sizes}, {"axis", int64_t{checkAxis("split", x, axis)}}};
  return x.hasValues() ? defineSplit({x}, attrs) : apply(splitOp, {x}, attrs);
}

Tensor stack(const Tensors& parts, int axis) { return apply(stackOp, parts, {{"axis", int64_t{axis}}})[0]; }

}  // namespace trestle
