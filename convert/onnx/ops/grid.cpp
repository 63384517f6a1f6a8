// GridSample: each output is a weighted sum of the inputs around a place that another tensor gives.
#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {
namespace {

/// One of the inputs that are read along an axis.
struct Tap {
  /// i64, and -1 where it reads nothing.
  Tensor place;
  Tensor weight;
};

Scalar cubic(Scalar distance) {
  constexpr double a = -0.75;
  return select(distance <= 1, ((a + 2) * distance - (a + 3)) * distance * distance + 1,
                a * (((distance - 5) * distance + 8) * distance - 4));
}

/// `coordinates` run from -1 to 1 over an axis of that size.
std::vector<Tap> tapsOf(const Call& c, const Tensor& coordinates, double size) {
  const std::string mode = c.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string padding = c.choice("padding_mode", {"zeros", "border", "reflection"});
  const double low = c.flag("align_corners") ? 0 : -0.5;
  const double span = size - 1 - (2 * low);
  const auto inside = [&](Scalar x) {
    if (padding == "reflection" && span > 0) {
      const Scalar turn = x - low - floor((x - low) / (2 * span)) * (2 * span);
      x = low + span - abs(turn - span);
    }
    return padding == "zeros" ? x : minimum(maximum(x, 0), size - 1);
  };
  const bool isCubic = mode.ends_with("cubic");
  const auto locate = [&](Scalar x) { return low + (x + 1) * (span / 2); };
  const Tensor source = map([&](Scalar x) { return isCubic ? locate(x) : inside(locate(x)); }, coordinates);
  const int reach = isCubic ? 2 : 1;
  std::vector<Tap> taps;
  for (int offset = 1 - reach; offset <= (mode == "nearest" ? 0 : reach); ++offset) {
    const auto place = [&](Scalar x) {
      const Scalar at = round(inside(mode == "nearest" ? round(x) : floor(x) + offset));
      return select(at >= 0, select(at < size, at, -1), -1);
    };
    const auto weight = [&](Scalar x) -> Scalar {
      const Scalar distance = offset > 0 ? floor(x) + offset - x : x - floor(x) - offset;
      if (mode == "nearest") return 1;
      return isCubic ? cubic(distance) : 1 - distance;
    };
    taps.push_back({mapAs({DType::i64, source.shape()}, place, source), map(weight, source)});
  }
  return taps;
}

Tensors sampled(const Call& c) {
  const Tensor& x = c[0];
  const Tensor& grid = c[1];
  const int axes = x.rank() - 2;
  if (axes < 1 || axes > 3 || grid.rank() != x.rank() || grid.size(0) != x.size(0) || grid.size(-1) != axes)
    throw InputError("the grid {} does not fit {}", toString(grid.shape()), toString(x.shape()));
  const Dims sizes = grid.shape().slice(1, axes + 1);
  std::vector<Tap> corners{{full({DType::i64, {}}, 0), full({DType::f32, {}}, 1)}};
  for (int axis = 0; axis < axes; ++axis) {
    // The grid lists the last axis first.
    const Tensor coordinates =
        reshape(slice(grid, -1, axes - 1 - axis, axes - axis), {x.size(0), 1, sizes.count()});
    const double size = real(x.size(2 + axis));
    const auto join = [&](Scalar outer, Scalar own) {
      return select(minimum(outer, own) < 0, -1, outer * size + own);
    };
    std::vector<Tap> more;
    for (const Tap& tap : tapsOf(c, cast(coordinates, promote(grid.dtype(), DType::f32)), size)) {
      for (const Tap& corner : corners)
        more.push_back({map(join, corner.place, tap.place), corner.weight * tap.weight});
    }
    corners = std::move(more);
  }
  const Tensor planes = reshape(x, {x.size(0), x.size(1), x.shape().slice(2, x.rank()).count()});
  Tensor y = full({DType::f32, {}}, 0);
  for (const Tap& corner : corners) y = y + takeAlong(planes, corner.place, 2) * corner.weight;
  return {reshape(cast(y, x.dtype()), x.shape().slice(0, 2) + sizes)};
}

}  // namespace

Rules gridRules() { return {{"GridSample", sampled}}; }

}  // namespace trestle::onnx
