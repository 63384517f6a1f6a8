#include "contexts/common/ordering.h"

namespace trestle {

KeyFormat::KeyFormat(DType dtype, bool descending) : bytes(byteSize(dtype, 1)), flip(descending ? ones : 0) {
  visit(dtype, [&]<class T>(T) {
    if constexpr (!std::is_unsigned_v<T>) sign = (ones / 2) + 1;
    if constexpr (std::is_class_v<T>) infinity = convert<T>(HUGE_VAL).bits;
    if constexpr (std::is_same_v<T, float>) infinity = std::bit_cast<uint32_t>(HUGE_VALF);
    if constexpr (std::is_same_v<T, double>) infinity = std::bit_cast<uint64_t>(HUGE_VAL);
  });
}

bool Sorting::claim(Call& call) {
  Operand& x = call.inputs[0];
  const auto axis = static_cast<int>(call.attrs.integer("axis"));
  Dims order = allAxes(x.shape.size());
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  if (!x.isDense(order)) x.require(order);
  for (Operand& output : call.outputs) output.require(order);
  return x.shape[axis] < int64_t{UINT32_MAX};
}

Sorting::Sorting(const Call& call)
    : KeyFormat(call.inputs[0].dtype, call.attrs.integer("descending") != 0),
      rows(call.inputs[0].shape.with(call.attrs.integer("axis"), 1).count()),
      length(call.inputs[0].shape.count() / rows),
      count(call.attrs.integer("count")) {}

}  // namespace trestle
