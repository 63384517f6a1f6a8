#include "contexts/codegen/sums.h"

namespace trestle::codegen {

Sums::Sums(const Call& call, const Dims& reducedSizes) : call_(call), reducedAxes_(reducedSizes.size()) {
  nest_.shape = reducedSizes;
  nest_.reduced = Dims::filled(reducedAxes_, 1);
  for (const int64_t size : call.outputs[0].shape) {
    nest_.shape.push_back(size);
    nest_.reduced.push_back(0);
  }
  if (nest_.shape.empty()) nest_.shape = nest_.reduced = {1};
}

Dims Sums::weights(std::initializer_list<std::pair<int, int64_t>> terms) const {
  Dims weights = Dims::filled(nest_.shape.size(), 0);
  for (const auto& [axis, weight] : terms) weights[axis] = nest_.shape[axis] == 1 ? 0 : weight;
  return weights;
}

Dims Sums::broadcast(const Operand& operand) const {
  return broadcastStrides(operand.shape, operand.strides, nest_.shape);
}

Scalar Sums::read(int argument, const Dims& strides, std::vector<Lookup> lookups) {
  const auto inputs = static_cast<int>(call_.inputs.size());
  const Operand& operand = argument < inputs ? call_.inputs[argument] : call_.outputs[argument - inputs];
  nest_.inputs.push_back({operand.dtype, strides, operand.alignment, argument, 0, std::move(lookups)});
  return builder_.input(static_cast<int>(nest_.inputs.size()) - 1, operand.dtype);
}

Nest Sums::finish(Scalars results, const Operand& leader) {
  auto argument = static_cast<int>(call_.inputs.size());
  if (const Expr* epilogue = call_.epilogue()) {
    Scalars values{results[0].to(call_.outputs[0].dtype)};
    for (int extra = argument - (epilogue->inputs - 1); extra < argument; ++extra)
      values.push_back(read(extra, broadcast(call_.inputs[extra])));
    results[0] = builder_.resultOf(*epilogue, values);
  }
  for (const Operand& output : call_.outputs)
    nest_.outputs.push_back({output.dtype, broadcast(output), output.alignment, argument++});

  auto [body, numbers] = builder_.finish(results);
  // The nest keeps the inputs that only lookups read, so the others keep their numbers.
  for (Instr& instr : body.code) {
    if (instr.prim == Prim::input) instr.immediate.integer = numbers[instr.immediate.integer];
  }
  for (Dims& weights : body.positions)
    weights = broadcastStrides(Dims::filled(weights.size(), 0), weights, nest_.shape);
  nest_.body = std::move(body);

  Dims order = allAxes(nest_.shape.size() - leader.shape.size());
  for (const int64_t axis : axisOrder(leader.shape, leader.strides)) order.push_back(reducedAxes_ + axis);
  nest_.reorder(order);
  return nest_;
}

}  // namespace trestle::codegen
