#include "graph/ops/integer.h"

#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/pool.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Tensors defineConvolution(const Tensors& in, const Attrs& attrs) {
  using Conv = IntegerConv2d;
  Site exact = *SiteScope::current();
  exact.productType = DType::f32;
  const SiteScope scope(exact);
  Tensors operands;
  for (int64_t i = 0; i < Conv::numberCount; ++i) operands.push_back(slice(in[Conv::numbers], 0, i, i + 1));
  const Tensor sums = conv2d(in[Conv::x] - operands[Conv::xZero],
                             in[Conv::filter] - permute(in[Conv::filterZero], {1, 0, 2, 3}),
                             Window::from(attrs), groupsOf(attrs));
  const bool adds = in.size() > Conv::addend;
  operands.insert(operands.end(), {sums, in[Conv::scale], in[Conv::shift], adds ? in[Conv::addend] : sums});
  const auto dtype = static_cast<DType>(attrs.integer("dtype"));
  return {mapAll({dtype, sums.shape()}, operands, [&](const Scalars& v) {
    const auto more = v.begin() + Conv::numberCount;
    Scalar y = (more[0] * more[1]) + more[2];
    if (attrs.integer("rounds") != 0) {
      y = round(minimum(maximum(y, v[Conv::innerLow]), v[Conv::innerHigh]));
      y = (y * v[Conv::innerScale]) + v[Conv::innerShift];
    }
    if (adds) y = y + (more[3] * v[Conv::addendScale]);
    y = minimum(maximum(y, v[Conv::low]), v[Conv::high]);
    return dtype == DType::u8 ? round(y) : y;
  })};
}

}  // namespace

const Op integerConv2dOp{.name = "integer_conv2d", .definition = defineConvolution};

const Op integerMaxPoolOp{
    .name = "integer_max_pool",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      return {cast(maxPool(cast(in[0], DType::f32), Window::from(attrs)), in[0].dtype())};
    },
};

}  // namespace trestle
