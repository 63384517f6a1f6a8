// Pooling. What the pooling ops cannot express is done one axis at a time.
#include "graph/ops/pool.h"

#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {
namespace {

std::vector<Slide> slidesIn(const Call& c) { return slidesOf(c, toDims(c.attribute<List>("kernel_shape"))); }

/// No tensor unless the op can do it.
Tensor direct(Tensor (*pool)(const Tensor&, const Window&), const Tensor& x, std::vector<Slide> slides) {
  if (slides.size() > 2 || !isFloat(x.dtype())) return {};
  for (int axis = 2; Slide& slide : slides) {
    const int64_t reach = ((slide.steps - 1) * slide.stride) + slide.extent();
    slide.after = std::max<int64_t>(reach - slide.before - x.size(axis++), 0);
    if (slide.dilation > 1 || std::max(slide.before, slide.after) >= slide.size) return {};
  }
  const Tensor y = pool(asImage(x), windowOf(slides));
  return x.rank() == 3 ? squeeze(y, 2) : y;
}

Tensors maxPooled(const Call& c) {
  const std::vector<Slide> slides = slidesIn(c);
  Tensor y = c[0];
  if (const Tensor pooled = c.wants(1) ? Tensor() : direct(maxPool, y, slides)) return {pooled};
  Dims order = allAxes(y.rank());
  if (c.flag("storage_order")) std::reverse(order.begin() + 2, order.end());
  Tensor places = mapAs({DType::i64, y.shape()}, [&] { return position(denseStrides(y.shape(), order)); });
  // From the last axis, so that of equal values the first in row-major order wins.
  for (int axis = y.rank() - 1; axis >= 2; --axis) {
    // A tap in the padding repeats the nearest one of its window that is not.
    const Slide& slide = slides[axis - 2];
    const auto inside = [&](Scalar tap) {
      const double gap = real(slide.dilation);
      const Scalar past = maximum(tap - real(y.size(axis)) + gap, 0);
      return tap + maximum(gap - 1 - tap, 0) / gap * gap - past / gap * gap;
    };
    const Tensor taps = map(inside, slide.taps());
    const Tensor windows = take(y, taps, axis);
    places = squeeze(takeAlong(take(places, taps, axis), argmax(windows, axis + 1), axis + 1), axis + 1);
    y = squeeze(cast(max(windows, {axis + 1}), y.dtype()), axis + 1);
  }
  return {y, places};
}

Tensor windowSums(Tensor x, const std::vector<Slide>& slides) {
  for (int axis = 2; axis < x.rank(); ++axis)
    x = squeeze(sum(take(x, slides[axis - 2].taps(), axis), {axis + 1}), axis + 1);
  return x;
}

/// How many taps of each window lie in x, or in x and its padding.
Tensor tapCounts(const Call& c, const std::vector<Slide>& slides, bool withPadding) {
  const Tensor& x = c[0];
  Tensor counts = full({DType::f32, {}}, 1);
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Slide& slide = slides[axis - 2];
    const Tensor taps = slide.taps();
    const Tensor inside =
        withPadding ? taps < x.size(axis) + slide.after : (taps >= 0) & (taps < x.size(axis));
    counts = counts * reshape(sum(inside, {1}), Dims::filled(x.rank(), 1).with(axis, slide.steps));
  }
  return counts;
}

Tensors averaged(const Call& c) {
  const std::vector<Slide> slides = slidesIn(c);
  const bool withPadding = c.flag("count_include_pad") &&
                           std::ranges::any_of(slides, [](const Slide& s) { return s.before + s.after > 0; });
  const Tensor counts = tapCounts(c, slides, withPadding);
  Tensor y = direct(averagePool, c[0], slides);
  if (!y) {
    y = windowSums(c[0], slides) / c.importer.folded(counts);
  } else if (withPadding) {
    y = y * c.importer.folded(tapCounts(c, slides, false) / counts);
  }
  return {cast(y, c[0].dtype())};
}

Tensors lpPooled(const Call& c) {
  const Tensor& x = c[0];
  const double p = real(checkRange("p", c.integer("p", 2), 1));
  const Tensor terms = pow(abs(cast(x, computeType(x.dtype()))), p);
  const Tensor total =
      c.operation.type == "LpPool" ? windowSums(terms, slidesIn(c)) : sum(terms, axesFrom(x, 2));
  return {cast(pow(total, 1 / p), x.dtype())};
}

}  // namespace

Rules poolRules() {
  return {
      {"AveragePool", averaged},
      {"GlobalAveragePool",
       [](const Call& c) -> Tensors { return {cast(mean(c[0], axesFrom(c[0], 2)), c[0].dtype())}; }},
      {"GlobalLpPool", lpPooled},
      {"GlobalMaxPool",
       [](const Call& c) -> Tensors { return {cast(max(c[0], axesFrom(c[0], 2)), c[0].dtype())}; }},
      {"LpPool", lpPooled},
      {"MaxPool", maxPooled},
  };
}

}  // namespace trestle::onnx
