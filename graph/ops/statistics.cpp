// Tensor's reductions, with NumPy's shapes and PyTorch's dtypes. Each is one op, so it runs as one fused
// loop.
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// Attributes: `axes`, as the user gave them, and `keep`. The statistic keeps the axes and may be of a wider
/// type.
template <Tensor (*statistic)(const Tensor& x, const Dims& axes, const Attrs& attrs), DType (*result)(DType)>
Tensors define(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  Dims axes;
  for (const int64_t given : attrs.dims("axes")) {
    if (given < -x.rank() || given >= x.rank())
      throw InputError("{} has no axis {}", toString(x.type()), given);
    const int64_t axis = given < 0 ? given + x.rank() : given;
    if (axes.contains(axis)) throw InputError("{} names an axis twice", toString(attrs.dims("axes")));
    axes.push_back(axis);
  }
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

Attrs attrsOf(const Tensor& x, const Axes& axes, bool keep) {
  return {{"axes", axes.named ? *axes.named : allAxes(x.rank())}, {"keep", static_cast<int64_t>(keep)}};
}

}  // namespace

Tensor Tensor::sum(const Axes& axes, bool keep) const {
  return apply(sumOp, {*this}, attrsOf(*this, axes, keep))[0];
}
Tensor Tensor::mean(const Axes& axes, bool keep) const {
  return apply(meanOp, {*this}, attrsOf(*this, axes, keep))[0];
}
Tensor Tensor::max(const Axes& axes, bool keep) const {
  return apply(maxOp, {*this}, attrsOf(*this, axes, keep))[0];
}
Tensor Tensor::min(const Axes& axes, bool keep) const {
  return apply(minOp, {*this}, attrsOf(*this, axes, keep))[0];
}

Tensor Tensor::var(const Axes& axes, bool keep, int64_t correction) const {
  return apply(varOp, {*this}, attrsOf(*this, axes, keep).with("correction", correction))[0];
}

}  // namespace trestle
