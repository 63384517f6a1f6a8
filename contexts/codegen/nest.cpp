#include "contexts/codegen/nest.h"

namespace trestle::codegen {

bool Access::variesAlong(int axis) const {
  return strides[axis] != 0 ||
         std::ranges::any_of(lookups, [&](const Lookup& lookup) { return lookup.weights[axis] != 0; });
}

Nest::Nest(const Loop& loop)
    : shape(loop.shape),
      reduced(loop.reduces() ? loop.reduced : Dims::filled(shape.size(), 1)),
      body(loop.body) {
  int argument = 0;
  for (const Loop::Access& from : loop.inputs)
    inputs.push_back({from.dtype, from.strides, from.alignment, argument++});
  for (const Loop::Access& from : loop.outputs)
    outputs.push_back({from.dtype, from.strides, from.alignment, argument++});
}

void Nest::reorder(const Dims& order) {
  Dims axes;
  for (const int64_t axis : order) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  if (axes.empty()) axes.push_back(order[-1]);
  const auto pick = [&](Dims& dims) {
    Dims picked;
    for (const int64_t axis : axes) picked.push_back(dims[axis]);
    dims = picked;
  };
  for (std::vector<Access>* accesses : {&inputs, &outputs}) {
    for (Access& access : *accesses) {
      pick(access.strides);
      for (Lookup& lookup : access.lookups) pick(lookup.weights);
    }
  }
  std::ranges::for_each(body.positions, pick);
  pick(shape);
  pick(reduced);
}

bool Nest::variesInRow(const Dims& strides) const { return variesInRow(Access{.strides = strides}); }

bool Nest::variesInRow(const Access& access) const {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (reduced[axis] == 1 && access.variesAlong(axis)) return true;
  }
  return false;
}

std::vector<int> Nest::stages() const {
  std::vector<int> stages;
  for (const Instr& instr : body.code) {
    int stage = 0;
    for (int a = 0; a < instr.arity(); ++a) stage = std::max(stage, stages[instr.args[a]]);
    stages.push_back(instr.prim == Prim::reduce ? stage + 1 : stage);
  }
  return stages;
}

int Nest::passes() const {
  const std::vector<int> waits = stages();
  int passes = std::ranges::max(waits);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (variesInRow(outputs[i])) passes = std::max(passes, waits[body.results[i]] + 1);
  }
  return passes;
}

int64_t Nest::count(bool ofReduced, const Dims& tile) const {
  int64_t product = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if ((reduced[axis] == 1) == ofReduced) product *= shape[axis] / (tile.empty() ? 1 : tile[axis]);
  }
  return product;
}

bool Nest::isHuge() const {
  // Half of what fits: indices run past the end by up to one stride of the whole grid.
  constexpr int64_t limit = int64_t{1} << 30;
  const auto reach = [&](const Dims& weights) {
    int64_t total = 0;
    for (int axis = 0; axis < shape.size(); ++axis) total += std::abs(weights[axis]) * (shape[axis] - 1);
    return total;
  };
  const auto isFar = [&](const Access& access) {
    int64_t total = reach(access.strides);
    for (const Lookup& lookup : access.lookups) {
      const int64_t span = (lookup.size * lookup.divisor) + std::abs(lookup.offset);
      total += std::max(span, reach(lookup.weights)) * std::max<int64_t>(lookup.stride, 1);
    }
    return total > limit;
  };
  return count(true) > limit || count(false) > limit || std::ranges::any_of(inputs, isFar) ||
         std::ranges::any_of(outputs, isFar) ||
         std::ranges::any_of(body.positions, [&](const Dims& weights) { return reach(weights) > limit; });
}

}  // namespace trestle::codegen
