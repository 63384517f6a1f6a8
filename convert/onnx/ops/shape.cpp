// Ops that rearrange, and those that make a tensor from a shape.
#include <cmath>

#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {
namespace {

/// A negative place counts from the end.
int64_t clampPlace(int64_t place, int64_t size, int64_t low, int64_t high) {
  return std::max(low, std::min(place < 0 ? place + size : place, high));
}

Dims sizesIn(const Call& c, size_t input) {
  c[input];
  Dims sizes = toDims(c.list(input));
  for (const int64_t size : sizes) checkRange("a size", size, 0, INT64_MAX);
  return sizes;
}

Tensors shapeOf(const Call& c) {
  const Dims& shape = c[0].shape();
  const int64_t start = clampPlace(c.integer("start", 0), shape.size(), 0, shape.size());
  const int64_t end = clampPlace(c.integer("end", shape.size()), shape.size(), start, shape.size());
  return {c.importer.constant(Constant::of(List(shape.begin() + start, shape.begin() + end)))};
}

Tensors reshaped(const Call& c) {
  const Tensor& x = c[0];
  c[1];
  Dims shape = toDims(c.list(1));
  const Importer& importer = c.importer;
  if (!shape.empty() && x.rank() > 0 && importer.statedBatch > 0 && shape[0] == importer.statedBatch &&
      x.size(0) == importer.actualBatch && !c.importer.isFixed(x)) {
    shape[0] = importer.actualBatch;
  }
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && !c.flag("allowzero")) shape[axis] = x.size(axis);
    checkRange("a size", shape[axis], std::ranges::count(shape, -1) == 1 ? -1 : 0, INT64_MAX);
  }
  return {reshape(x, shape)};
}

Tensors flatten(const Call& c) {
  const Dims& shape = c[0].shape();
  const int axis = c.integer("axis", 1) == shape.size() ? shape.size() : c.axis(1);
  return {reshape(c[0], {shape.slice(0, axis).count(), shape.slice(axis, shape.size()).count()})};
}

Tensors squeezed(const Call& c) {
  Dims axes = axesOf(c[0], c.list(1, "axes"));
  if (axes.empty()) return {squeeze(c[0])};
  std::ranges::sort(axes, std::greater());
  Tensor y = c[0];
  for (const int64_t axis : axes) y = squeeze(y, static_cast<int>(axis));
  return {y};
}

Tensors unsqueezed(const Call& c) {
  const Dims given = toDims(c.list(1, "axes"));
  const Tensor result = placeholder({DType::f32, c[0].shape() + Dims::filled(given.size(), 1)});
  const Dims axes = axesOf(result, {given.begin(), given.end()});
  Dims shape;
  for (int axis = 0, next = 0; axis < result.rank(); ++axis)
    shape.push_back(axes.contains(axis) ? 1 : c[0].size(next++));
  return {reshape(c[0], shape)};
}

Tensors transposed(const Call& c) {
  Dims backwards = allAxes(c[0].rank());
  std::ranges::reverse(backwards);
  return {permute(c[0], c.has("perm") ? toDims(c.integers("perm")) : backwards)};
}

Tensors joined(const Call& c) {
  Tensors parts = c.all();
  const int axis = c.axis({});
  std::erase_if(parts, [](const Tensor& part) { return part.count() == 0; });
  return {concat(parts.empty() ? c.inputs : parts, axis)};
}

Tensors divided(const Call& c) {
  const int axis = c.axis(0);
  const int64_t size = c[0].size(axis);
  const int64_t count = checkRange("the number of outputs", std::ssize(c.operation.outputs), 1);
  List sizes = c.list(1, "split");
  for (int64_t left = size; !c.has(1) && !c.has("split") && std::ssize(sizes) < count; left -= sizes.back())
    sizes.push_back(std::min(left, divideUp(size, count)));
  Tensors parts;
  int64_t start = 0;
  for (const int64_t length : sizes) {
    parts.push_back(slice(c[0], axis, start, start + checkRange("a part's size", length, 0, size)));
    start += length;
  }
  if (start != size) throw InputError("the parts add up to {}, and the axis has {}", start, size);
  return std::ssize(sizes) <= Dims::maxRank ? split(c[0], toDims(sizes), axis) : parts;
}

Tensors sliced(const Call& c) {
  Tensor y = c[0];
  const List starts = c.list(1, "starts");
  const List ends = c.list(2, "ends");
  const Dims axes =
      c.has(3) || c.has("axes")
          ? axesOf(y, c.list(3, "axes"))
          : allAxes(static_cast<int>(checkRange("the number of starts", std::ssize(starts), 0, y.rank())));
  const List steps = c.has(4) ? c.list(4) : List(starts.size(), 1);
  if (ends.size() != starts.size() || steps.size() != starts.size() || axes.size() != std::ssize(starts))
    throw InputError("its starts, ends, axes and steps differ in number");
  for (int i = 0; i < axes.size(); ++i) {
    const auto axis = static_cast<int>(axes[i]);
    const int64_t size = y.size(axis);
    if (steps[i] >= 0) {
      const int64_t start = clampPlace(starts[i], size, 0, size);
      y = slice(y, axis, start, clampPlace(ends[i], size, start, size), steps[i]);
    } else if (size > 0) {
      const int64_t start = clampPlace(starts[i], size, 0, size - 1);
      const int64_t step = std::max(steps[i], -size);
      y = gather(y, counting((start - clampPlace(ends[i], size, -1, start) - step - 1) / -step, start, step),
                 axis);
    }
  }
  return {y};
}

Tensors tiled(const Call& c) {
  Tensor y = c[0];
  const Dims repeats = sizesIn(c, 1);
  if (repeats.size() != y.rank()) throw InputError("{} repeats for {}", repeats.size(), toString(y.type()));
  for (int axis = 0; axis < y.rank(); ++axis) {
    const Dims shape = y.shape();
    const Dims runs{shape.slice(0, axis).count(), 1, shape.slice(axis, y.rank()).count()};
    y = reshape(expand(reshape(y, runs), runs.with(1, repeats[axis])),
                shape.with(axis, Dims{shape[axis], repeats[axis]}.count()));
  }
  return {y};
}

Tensors pad(const Call& c) {
  Tensor y = c[0];
  const std::string mode = c.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const List pads = c.list(1, "pads");
  const Dims axes = c.has(3) ? axesOf(y, c.list(3)) : allAxes(y.rank());
  if (std::ssize(pads) != 2L * axes.size()) throw InputError("{} pads for {} axes", pads.size(), axes.size());
  const Tensor value = c.has(2) ? reshape(c[2], {}) : full({y.dtype(), {}}, c.real("value", 0));
  for (int i = 0; i < axes.size(); ++i) {
    const auto axis = static_cast<int>(axes[i]);
    const int64_t before = checkRange("a padding", pads[i], -largestSize);
    const int64_t after = checkRange("a padding", pads[axes.size() + i], -largestSize);
    // A constant is added before anything is cut; the other modes repeat what is left.
    const int64_t cutBefore = mode == "constant" && after > 0 ? 0 : std::min<int64_t>(before, 0);
    const int64_t cutAfter = mode == "constant" && before > 0 ? 0 : std::min<int64_t>(after, 0);
    y = padded(y, axis, cutBefore, cutAfter);
    if (before <= 0 && after <= 0) continue;
    const double size = real(y.size(axis));
    const int64_t length = y.size(axis) + before - cutBefore + after - cutAfter;
    const Tensor places = counting(checkRange("the padded size", length, 0, INT64_MAX), cutBefore - before);
    const auto source = [&](Scalar place) {
      if (mode == "constant") return place;
      if (mode == "edge") return minimum(maximum(place, 0), size - 1);
      if (mode == "wrap") return (place % size + size) % size;
      const Scalar turn = abs(place) % (2 * size - 2);
      return minimum(turn, 2 * size - 2 - turn);
    };
    y = gather(y, map(source, places), axis);
    if (mode == "constant" && numberIn(c.importer, value) != 0)
      y = where(along(y, axis, (places >= 0) & (places < static_cast<int64_t>(size))), y, value);
  }
  return {y};
}

Tensors depthToSpace(const Call& c) {
  const Tensor& x = c[0];
  const int64_t block = checkRange("blocksize", c.integer("blocksize"), 1);
  const int64_t channels = x.size(1) / (block * block);
  const Tensor y =
      c.choice("mode", {"DCR", "CRD"}) == "DCR"
          ? permute(reshape(x, {x.size(0), block, block, channels, x.size(2), x.size(3)}), {0, 3, 4, 1, 5, 2})
          : permute(reshape(x, {x.size(0), channels, block, block, x.size(2), x.size(3)}),
                    {0, 1, 4, 2, 5, 3});
  return {reshape(y, {x.size(0), channels, x.size(2) * block, x.size(3) * block})};
}

Tensors spaceToDepth(const Call& c) {
  const Tensor& x = c[0];
  const int64_t block = checkRange("blocksize", c.integer("blocksize"), 1);
  const Tensor blocks =
      reshape(x, {x.size(0), x.size(1), x.size(2) / block, block, x.size(3) / block, block});
  const Dims order =
      c.choice("mode", {"DCR", "CRD"}) == "DCR" ? Dims{0, 3, 5, 1, 2, 4} : Dims{0, 1, 3, 5, 2, 4};
  return {reshape(permute(blocks, order),
                  {x.size(0), x.size(1) * block * block, blocks.size(2), blocks.size(4)})};
}

Tensors filled(const Call& c) {
  if (!c.has("value")) return {full({DType::f32, sizesIn(c, 0)}, 0)};
  const auto& value = c.attribute<Constant>("value");
  return {c.importer.as(broadcastTo(reshape(c.importer.constant(value), {}), sizesIn(c, 0)), *value.element)};
}

Tensors range(const Call& c) {
  const double count = std::max(std::ceil((c.number(1) - c.number(0)) / c.number(2)), 0.0);
  if (!(count <= real(largestSize))) throw InputError("the range has {} elements", count);
  const auto element = [](Scalar start, Scalar step) {
    return start + position({1}).to(start.type()) * step;
  };
  return {
      mapAs({c[0].dtype(), {static_cast<int64_t>(count)}}, element, reshape(c[0], {}), reshape(c[2], {}))};
}

Tensors eyeLike(const Call& c) {
  const DType dtype = c.has("dtype") ? elementType(c.integer("dtype")).dtype : c[0].dtype();
  return {mapAs({dtype, c[0].shape()}, [&] { return equal(position({-1, 1}), real(c.integer("k", 0))); })};
}

Tensors triangle(const Call& c) {
  const auto keep = [&](Scalar x, Scalar k) {
    const Scalar diagonal = position({-1, 1});
    return select(c.flag("upper", true) ? diagonal >= k : diagonal <= k, x, 0);
  };
  return {mapAs(c[0].type(), keep, c[0], c.has(1) ? reshape(c[1], {}) : full({DType::i64, {}}, 0))};
}

}  // namespace

Rules shapeRules() {
  return {
      {"Concat", joined},
      {"ConstantOfShape", filled, 0},
      {"DepthToSpace", depthToSpace},
      {"Expand",
       [](const Call& c) -> Tensors { return {expand(c[0], broadcastShapes(c[0].shape(), sizesIn(c, 1)))}; },
       1},
      {"EyeLike", eyeLike},
      {"Flatten", flatten},
      {"Pad", pad, 1},
      {"Range", range, 0},
      {"Reshape", reshaped, 1},
      {"Shape", shapeOf},
      {"Size", [](const Call& c) -> Tensors { return {reshape(counting(1, c[0].count()), {})}; }},
      {"Slice", sliced, 1},
      {"SpaceToDepth", spaceToDepth},
      {"Split", divided, 1},
      {"Squeeze", squeezed, 1},
      {"Tile", tiled, 1},
      {"Transpose", transposed},
      {"Trilu", triangle, 1},
      {"Unsqueeze", unsqueezed, 1},
  };
}

}  // namespace trestle::onnx
