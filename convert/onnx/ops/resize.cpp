// Resampling, one axis at a time: each output is a weighted sum of a few inputs, which the host works out.
#include <cmath>

#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {
namespace {

struct Scaling {
  int axis;
  double scale;
  int64_t size;
  /// The part of the input that is taken, from 0 to 1.
  double start = 0;
  double end = 1;
};

/// Upsample, and Resize in opset 10, have fewer inputs and other defaults.
bool isOld(const Call& c) { return c.operation.type == "Upsample" || c.importer.opset < 11; }

std::vector<Scaling> scalingsOf(const Call& c) {
  const Tensor& x = c[0];
  const Dims axes = c.has("axes") ? axesOf(x, c.integers("axes")) : allAxes(x.rank());
  std::vector<double> scales = isOld(c) ? c.reals(1, "scales") : c.reals(2);
  const List sizes = c.list(3);
  if ((sizes.empty() ? std::ssize(scales) : std::ssize(sizes)) != axes.size() || axes.empty() ||
      x.count() == 0)
    throw InputError("it needs a scale or a size for each of {} axes of {}", axes.size(), toString(x.type()));
  const std::string policy = c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (!sizes.empty()) {
    scales.clear();
    for (int i = 0; i < axes.size(); ++i) scales.push_back(real(sizes[i]) / real(x.shape()[axes[i]]));
    if (policy != "stretch")
      scales.assign(scales.size(),
                    policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales));
  }
  std::vector<Scaling> scalings;
  for (int i = 0; i < axes.size(); ++i) {
    const double size = (scales[i] * real(x.shape()[axes[i]])) + (sizes.empty() ? 0 : 0.5);
    scalings.push_back(
        {static_cast<int>(axes[i]), scales[i], checkRange("the new size", convert<int64_t>(size), 1)});
  }
  return scalings;
}

/// Where in an input of that size an output lies.
double sourceOf(const std::string& transform, const Scaling& s, double size, double place) {
  const double gaps = real(s.size - 1);
  if (transform == "asymmetric") return place / s.scale;
  if (transform == "tf_half_pixel_for_nn") return (place + 0.5) / s.scale;
  if (transform == "align_corners") return gaps == 0 ? 0 : place * (size - 1) / gaps;
  if (transform == "tf_crop_and_resize")
    return (size - 1) * (s.start + (s.end - s.start) * (gaps == 0 ? 0.5 : place / gaps));
  if (transform == "pytorch_half_pixel" && s.size == 1) return 0;
  const double offset =
      transform == "half_pixel_symmetric" ? size / 2 * (1 - real(s.size) / (s.scale * size)) : 0;
  return offset + ((place + 0.5) / s.scale) - 0.5;
}

double nearest(const std::string& rounding, double place) {
  if (rounding == "floor") return std::floor(place);
  if (rounding == "ceil") return std::ceil(place);
  return rounding == "round_prefer_ceil" ? std::floor(place + 0.5) : std::ceil(place - 0.5);
}

double cubic(double distance, double a) {
  if (distance <= 1) return (((a + 2) * distance - (a + 3)) * distance * distance) + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

Tensor interpolate(const Call& c, const Tensor& x, const Scaling& s, const std::vector<double>& sources,
                   bool isCubic) {
  const int64_t size = x.size(s.axis);
  const double squeezing = c.flag("antialias") ? std::min(s.scale, 1.0) : 1;
  const auto reach =
      checkRange("the filter's reach", convert<int64_t>(std::ceil((isCubic ? 2 : 1) / squeezing)), 1, 4096);
  checkTable(2 * reach * s.size);
  const double coefficient = c.real("cubic_coeff_a", -0.75);
  const bool excludes = c.flag("exclude_outside");
  std::vector places(2 * reach, List(s.size));
  std::vector weights(2 * reach, std::vector<double>(s.size));
  for (int64_t i = 0; i < s.size; ++i) {
    double total = 0;
    for (int64_t tap = 0; tap < 2 * reach; ++tap) {
      const double place = std::floor(sources[i]) + real(tap + 1 - reach);
      const double distance = std::abs(place - sources[i]) * squeezing;
      const double weight = isCubic ? cubic(distance, coefficient) : std::max(1 - distance, 0.0);
      places[tap][i] = std::clamp<int64_t>(convert<int64_t>(place), 0, size - 1);
      total += weights[tap][i] = excludes && (place < 0 || place >= real(size)) ? 0 : weight;
    }
    for (std::vector<double>& tap : weights) tap[i] /= total == 0 ? 1 : total;
  }
  Tensor y;
  for (int64_t tap = 0; tap < 2 * reach; ++tap) {
    const Tensor part = gather(x, c.importer.constant(Constant::of(places[tap])), s.axis);
    const Array factors = Array({s.size}, weights[tap]).to(x.dtype() == DType::f64 ? DType::f64 : DType::f32);
    const Tensor term = part * along(part, s.axis, c.importer.constant(Constant::of(factors)));
    y = y ? y + term : term;
  }
  return y;
}

Tensors resized(const Call& c) {
  const std::string mode = c.choice("mode", {"nearest", "linear", "cubic"});
  const std::string transform =
      isOld(c) ? "asymmetric"
               : c.choice("coordinate_transformation_mode",
                          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  const std::string rounding =
      isOld(c) ? "floor"
               : c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  std::vector<Scaling> scalings = scalingsOf(c);
  const bool crops = transform == "tf_crop_and_resize";
  const std::vector<double> region = crops ? c.reals(1) : std::vector<double>{};
  if (crops && region.size() != 2 * scalings.size())
    throw InputError("its roi needs a start and an end for each axis");

  Tensor y = c[0];
  for (size_t i = 0; i < scalings.size(); ++i) {
    Scaling& s = scalings[i];
    if (crops) std::tie(s.start, s.end) = std::pair(region[i], region[scalings.size() + i]);
    if (s.scale == 1 && s.start == 0 && s.end == 1) continue;
    checkTable(s.size);
    const int64_t size = y.size(s.axis);
    std::vector<double> sources;
    List places;
    std::vector<uint8_t> outside;
    for (int64_t place = 0; place < s.size; ++place) {
      const double source = sources.emplace_back(sourceOf(transform, s, real(size), real(place)));
      places.push_back(std::clamp<int64_t>(convert<int64_t>(nearest(rounding, source)), 0, size - 1));
      outside.push_back(source < 0 || source > real(size - 1) ? 1 : 0);
    }
    y = mode == "nearest" ? gather(y, c.importer.constant(Constant::of(places)), s.axis)
                          : interpolate(c, y, s, sources, mode == "cubic");
    if (crops) {
      const Tensor mask = along(y, s.axis, c.importer.constant(Constant::of(Array({s.size}, outside))));
      y = where(mask, c.real("extrapolation_value", 0), y);
    }
  }
  const ElementType& element = elementType(c[0].dtype());
  if (isFloat(element.dtype) || !isFloat(y.dtype())) return {cast(y, element.dtype)};
  const double end = std::ldexp(1, element.bits - (element.isSigned ? 1 : 0));
  return {cast(clip(round(y), element.isSigned ? -end : 0, end - 1), element.dtype)};
}

}  // namespace

Rules resizeRules() { return {{"Resize", resized, 1}, {"Upsample", resized, 1}}; }

}  // namespace trestle::onnx
