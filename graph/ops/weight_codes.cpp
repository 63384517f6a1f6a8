#include "graph/ops/weight_codes.h"

#include "graph/ops/math.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Scalar within(Scalar x, double low, double high) { return minimum(maximum(x, low), high); }

/// Twice the values of E2M1.
Scalar nearestFp4(Scalar x) {
  const Scalar gap = select(abs(x) < 4, 1, select(abs(x) < 8, 2, 4));
  return within(round(x / gap) * gap, -12, 12);
}

Dims withFirst(int axis, int rank) {
  Dims order = allAxes(rank);
  std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
  return order;
}

/// Of the format's candidates, the scale that leaves the least squared error in each row.
Tensor bestScale(const Tensor& rows, const CodeFormat& format) {
  const auto candidate = [&](Scalar largest) {
    Scalar reach = format.reaches[0];
    for (size_t i = 1; i < format.reaches.size(); ++i)
      reach = select(equal(indexAlong(-3), static_cast<double>(i)), format.reaches[i], reach.to(DType::f32));
    return maximum(largest / reach, leastScale);
  };
  const Dims column{rows.size(0), 1};
  const Tensor scales =
      mapAs({DType::f32, {std::ssize(format.reaches), rows.size(0), 1}}, candidate, max(abs(rows), {1}));
  if (scales.size(0) == 1) return reshape(scales, column);
  const auto error = [&](Scalar weight, Scalar scale) {
    const Scalar lost = weight - (scale * format.nearest(weight / scale));
    return lost * lost;
  };
  const Tensor errors = sum(map(error, rows, scales), {2});
  const auto chosen = [](Scalar scale, Scalar error, Scalar least) {
    return select(error > least, 0, scale);
  };
  return reshape(max(map(chosen, scales, errors, min(errors, {0})), {0}), column);
}

}  // namespace

const std::vector<CodeFormat>& codeFormats() {
  using enum DType;
  static const std::vector<CodeFormat> formats{
      {"int8", 8, i8, [](Scalar x) { return within(round(x), -127, 127); }, {127}},
      {"uint8", 8, u8},
      {"fp8", 8, f8e4m3, [](Scalar x) { return within(x, -448, 448); }, {448}},
      {"int4",
       4,
       i8,
       [](Scalar x) { return within(round(x), -8, 7); },
       {7, 8, 9, 10, 11.5, 13, 16, 20},
       {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}},
      {"fp4",
       4,
       i8,
       nearestFp4,
       {12, 13, 14.5, 16, 18, 21, 25, 32},
       {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
      {"int2",
       2,
       i8,
       [](Scalar x) { return select(x < 0, select(x < -2, -3, -1), select(x < 2, 1, 3)); },
       {3, 4, 5, 6.5, 8.5, 11, 15, 22},
       {-3, -1, 1, 3}},
      {"int1", 1, i8, [](Scalar x) { return select(x < 0, -1, 1); }, {1}, {-1, 1}},
  };
  return formats;
}

const CodeFormat* findCodeFormat(std::string_view name) {
  const auto found = std::ranges::find(codeFormats(), name, &CodeFormat::name);
  return found == codeFormats().end() ? nullptr : &*found;
}

Coded encodeWeight(const Tensor& weight, const Coding& coding) {
  const CodeFormat& format = *coding.format;
  const Tensor rows = reshape(permute(weight, withFirst(coding.axis, weight.rank())), {coding.groups, -1});
  if (format.nearest == nullptr) {
    const Grid grid = gridFor(min(rows, {1}), max(rows, {1}), format.dtype);
    return {quantizeLinear(rows, grid, format.dtype), grid};
  }
  Tensor scale = bestScale(rows, format);
  const Tensor codes = map([&](Scalar x, Scalar scale) { return format.nearest(x / scale); }, rows, scale);
  if (format.bits < 8) {
    const auto leastSquares = [](Scalar along, Scalar length) {
      return maximum(along / maximum(length, 1), leastScale);
    };
    scale = map(leastSquares, sum(rows * codes, {1}), sum(codes * codes, {1}));
  }
  return {cast(codes, format.dtype), {scale, full({DType::f32, {}}, 0)}};
}

Tensor decodeWeight(const Coded& coded, int axis, const Dims& shape) {
  const Dims order = withFirst(axis, shape.size());
  Dims moved;
  Dims back = order;
  for (int i = 0; i < order.size(); ++i) {
    moved.push_back(shape[order[i]]);
    back[order[i]] = i;
  }
  return permute(reshape(dequantizeLinear(coded), moved), back);
}

}  // namespace trestle
