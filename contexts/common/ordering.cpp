#include "contexts/common/ordering.h"

#include "graph/scalar.h"

namespace trestle {

bool Sorting::claim(Call& call) {
  Operand& x = call.inputs[0];
  const auto axis = static_cast<int>(call.attrs.integer("axis"));
  Dims order = allAxes(x.shape.size());
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  if (!x.isDense(order)) x.require(order);
  for (Operand& output : call.outputs) output.require(order);
  return x.shape[axis] < UINT32_MAX;
}

Sorting::Sorting(const Call& call)
    : rows(call.inputs[0].shape.with(call.attrs.integer("axis"), 1).count()),
      length(call.inputs[0].shape.count() / rows),
      count(call.attrs.integer("count")),
      bytes(byteSize(call.inputs[0].dtype, 1)),
      ones(UINT64_MAX >> (64 - (8 * bytes))),
      flip(call.attrs.integer("descending") != 0 ? ones : 0) {
  visit(call.inputs[0].dtype, [&]<class T>(T) {
    if constexpr (!std::is_unsigned_v<T>) sign = (ones / 2) + 1;
    if constexpr (std::is_class_v<T>) infinity = convert<T>(HUGE_VAL).bits;
    if constexpr (std::is_same_v<T, float>) infinity = std::bit_cast<uint32_t>(HUGE_VALF);
    if constexpr (std::is_same_v<T, double>) infinity = std::bit_cast<uint64_t>(HUGE_VAL);
  });
}

std::optional<Call> extremeInOnePass(const Call& call) {
  constexpr int64_t shortest = 512;
  Operand x = call.inputs[0];
  const int64_t axis = call.attrs.integer("axis");
  if (x.dtype != DType::f32 || x.shape[axis] < shortest || x.shape[axis] > UINT32_MAX) return std::nullopt;
  x.dtype = DType::u32;

  ExprBuilder builder;
  const Scalar bits = builder.input(0, x.dtype);
  const Scalar size = bits & INT32_MAX;
  const Scalar isAway = call.attrs.integer("largest") != 0 ? size < bits : equal(size, bits);
  const Scalar order =
      select(size > std::bit_cast<uint32_t>(HUGE_VALF), INT32_MAX, select(isAway, -size, size));
  const Scalar place = position(Dims::filled(x.shape.size(), 0).with(axis, 1));
  const Scalar best = builder.reduce(Prim::maximum, (order.to(DType::i64) << 32) - place);
  return Call{&loopOp,
              {{"body", std::make_shared<const Expr>(builder.finish({-best & UINT32_MAX}).expr)},
               {"domain", x.shape},
               {"axes", Dims{axis}}},
              {x},
              call.outputs};
}

}  // namespace trestle
