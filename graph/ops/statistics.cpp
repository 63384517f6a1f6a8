// Tensor's reductions, with NumPy's shapes and PyTorch's dtypes. Each is one op, so it runs as one fused
// loop.
#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// Attributes: `axes` and `keep`. The statistic keeps the axes and may be of a wider
/// type.
template <Tensor (*statistic)(const Tensor& x, const Dims& axes, const Attrs& attrs), DType (*result)(DType)>
Tensors define(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  const Dims& axes = attrs.dims("axes");
  const Tensor y = cast(statistic(x, axes, attrs), result(x.dtype()));
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (attrs.integer("keep") != 0 || !axes.contains(axis)) shape.push_back(y.size(axis));
  }
  return {reshape(y, shape)};
}

DType same(DType dtype) { return dtype; }
DType summed(DType dtype) { return isFloat(dtype) ? arithmeticType(dtype) : DType::i64; }
DType real(DType dtype) { return isFloat(dtype) ? arithmeticType(dtype) : DType::f32; }

Tensor total(const Tensor& x, const Dims& axes, const Attrs& /*attrs*/) {
  return sum(isFloat(x.dtype()) ? x : cast(x, DType::i64), axes);
}

Tensor largest(const Tensor& x, const Dims& axes, const Attrs& /*attrs*/) { return max(x, axes); }
Tensor smallest(const Tensor& x, const Dims& axes, const Attrs& /*attrs*/) { return min(x, axes); }

Tensor average(const Tensor& x, const Dims& axes, const Attrs& attrs) {
  return total(x, axes, attrs) / static_cast<double>(reducedCount(x.shape(), axes));
}

/// The mean of the squares less the squared mean would cancel, so distances are taken from a centre. That is
/// the mean, or to save a second read of a large tensor, the mean of a 32nd of it. Such a part's mean is at
/// most sqrt(32) deviations off, so what then cancels is five bits at worst.
Tensor variance(const Tensor& x, const Dims& axes, const Attrs& attrs) {
  constexpr int64_t parts = 32;
  constexpr int64_t large = 1 << 22;
  const int64_t count = reducedCount(x.shape(), axes);
  const auto freedom = static_cast<double>(std::max<int64_t>(count - attrs.integer("correction"), 0));
  const int64_t* cut =
      std::ranges::find_if(axes, [&](int64_t axis) { return x.shape()[axis] >= 16 * parts; });
  const bool sampled = x.count() >= large && cut != axes.end();
  const Tensor centre =
      sampled ? average(slice(x, static_cast<int>(*cut), 0, x.shape()[*cut] / parts), axes, attrs).detach()
              : average(x, axes, attrs);
  const Tensor distances = mapAs({centre.dtype(), x.shape()}, std::minus(), x, centre);
  const Tensor squares = sum(distances * distances, axes);
  if (!sampled) return squares / freedom;
  const auto corrected = [&](Scalar squares, Scalar offset) {
    return maximum(squares - offset * (offset / static_cast<double>(count)), 0) / freedom;
  };
  return map(corrected, squares, sum(distances, axes));
}

const Op sumOp{.name = "sum", .definition = define<total, summed>};
const Op meanOp{.name = "mean", .definition = define<average, real>};
const Op maxOp{.name = "max", .definition = define<largest, same>};
const Op minOp{.name = "min", .definition = define<smallest, same>};
const Op varOp{.name = "var", .definition = define<variance, real>};

Tensor statistic(const Op& op, const Tensor& x, const Axes& given, bool keep, int64_t correction = 0) {
  Dims axes = given.named ? Dims{} : allAxes(x.rank());
  for (int i = 0; given.named && i < given.named->size(); ++i) {
    const int axis = checkAxis(op.name, x, (*given.named)[i]);
    if (axes.contains(axis)) throw InputError("{}: {} names an axis twice", op.name, toString(*given.named));
    axes.push_back(axis);
  }
  const Attrs attrs = &op == &varOp
                          ? Attrs{{"axes", axes}, {"keep", int64_t{keep}}, {"correction", correction}}
                          : Attrs{{"axes", axes}, {"keep", int64_t{keep}}};
  return std::move((x.hasValues() ? runNow(op, {&x, 1}, attrs, {}) : apply(op, {x}, attrs))[0]);
}

}  // namespace

Tensor Tensor::sum(const Axes& axes, bool keep) const { return statistic(sumOp, *this, axes, keep); }
Tensor Tensor::mean(const Axes& axes, bool keep) const { return statistic(meanOp, *this, axes, keep); }
Tensor Tensor::max(const Axes& axes, bool keep) const { return statistic(maxOp, *this, axes, keep); }
Tensor Tensor::min(const Axes& axes, bool keep) const { return statistic(minOp, *this, axes, keep); }
Tensor Tensor::var(const Axes& axes, bool keep, int64_t correction) const {
  return statistic(varOp, *this, axes, keep, correction);
}

}  // namespace trestle
