#include "contexts/common/gemm.h"

#include <optional>

namespace trestle {
namespace {

std::optional<Gemm::Matrix> matrixOf(int64_t rows, int64_t columns, int64_t rowStride, int64_t columnStride) {
  if ((columns == 1 || columnStride == 1) && (rows == 1 || rowStride >= columns))
    return Gemm::Matrix{false, rows == 1 ? columns : rowStride};
  if ((rows == 1 || rowStride == 1) && (columns == 1 || columnStride >= rows))
    return Gemm::Matrix{true, columns == 1 ? rows : columnStride};
  return std::nullopt;
}

std::optional<Gemm::Matrix> matrixOf(const Operand& x) {
  return matrixOf(x.shape[-2], x.shape[-1], x.strides[-2], x.strides[-1]);
}

}  // namespace

void Gemm::require(Call& call) {
  const Dims order = allAxes(call.outputs[0].shape.size());
  call.outputs[0].require(order);
  for (const int factor : {0, 1}) {
    if (!matrixOf(call.inputs[factor])) call.inputs[factor].require(order);
  }
}

Gemm::Gemm(const Call& call)
    : m(call.inputs[0].shape[-2]),
      n(call.inputs[1].shape[-1]),
      k(call.inputs[0].shape[-1]),
      a(matrixOf(call.inputs[0]).value()),
      b(matrixOf(call.inputs[1]).value()),
      c{false, n} {
  const Dims& shape = call.outputs[0].shape;
  const auto spread = [&](const Operand& x) { return broadcastStrides(x.shape, x.strides, shape); };
  const std::array strides{spread(call.inputs[0]), spread(call.inputs[1]), spread(call.outputs[0])};

  int axes = shape.size() - 2;
  for (; axes > 0; --axes) {
    const int64_t size = shape[axes - 1];
    if (size == 1) continue;
    const int64_t step = strides[0][axes - 1];
    const auto stacked = matrixOf(m * size, k, m == 1 ? step : a.rowStride(), strides[0][-1]);
    if (strides[1][axes - 1] != 0 || !stacked || (m > 1 && step != m * a.rowStride())) break;
    a = *stacked;
    m *= size;
  }

  const std::array merged{&a.batchStrides, &b.batchStrides, &c.batchStrides};
  for (int axis = 0; axis < axes; ++axis) {
    if (shape[axis] == 1) continue;
    bool joins = !batch.empty();
    for (int i = 0; joins && i < 3; ++i) joins = (*merged[i])[-1] == strides[i][axis] * shape[axis];
    if (!joins) {
      batch.push_back(1);
      for (Dims* entry : merged) entry->push_back(0);
    }
    batch[-1] *= shape[axis];
    for (int i = 0; i < 3; ++i) (*merged[i])[-1] = strides[i][axis];
  }
  if (batch.empty()) {
    batch = {1};
    for (Dims* entry : merged) *entry = {0};
  }
}

}  // namespace trestle
