#include "engine/loop.h"

#include <algorithm>

#include "graph/ops/reduce.h"
#include "graph/scalar.h"

namespace trestle {
namespace {

Expr reductionBody(const Call& call) {
  ExprBuilder builder;
  const auto combine = static_cast<Prim>(call.attrs.integer("combine"));
  return builder.finish({builder.reduce(combine, builder.input(0, call.inputs[0].dtype))}).expr;
}

/// The axis order that the most bytes of full-sized operands follow. Scattered stores cost more than loads.
Dims majorityOrder(const Call& call, const Dims& domain) {
  std::vector<std::pair<Dims, int64_t>> votes{{allAxes(domain.size()), 0}};
  const auto count = [&](const std::vector<Operand>& operands, int64_t weight) {
    for (const Operand& operand : operands) {
      if (operand.shape.count() != domain.count()) continue;
      const Dims order = axisOrder(domain, broadcastStrides(operand.shape, operand.strides, domain));
      auto vote = std::ranges::find(votes, order, &std::pair<Dims, int64_t>::first);
      if (vote == votes.end()) vote = votes.emplace(vote, order, 0);
      vote->second += weight * byteSize(operand.dtype, 1);
    }
  };
  count(call.inputs, 2);
  count(call.outputs, 3);
  return std::ranges::max(votes, {}, &std::pair<Dims, int64_t>::second).first;
}

/// Puts the axes in `order` and merges neighbours, rewriting every set of strides to match.
void simplifyAxes(Loop& loop, const Dims& domain, const Dims& axes, const Dims& order,
                  const std::vector<Dims*>& strides) {
  std::vector<Dims> merged(strides.size());
  for (const int64_t axis : order) {
    if (domain[axis] == 1) continue;
    const int64_t isReduced = axes.contains(axis) ? 1 : 0;
    bool joins = !loop.shape.empty() && loop.reduced[-1] == isReduced;
    for (size_t i = 0; joins && i < strides.size(); ++i)
      joins = merged[i][-1] == (*strides[i])[axis] * domain[axis];
    if (!joins) {
      loop.shape.push_back(1);
      loop.reduced.push_back(isReduced);
      for (Dims& entry : merged) entry.push_back(0);
    }
    loop.shape[-1] *= domain[axis];
    for (size_t i = 0; i < strides.size(); ++i) merged[i][-1] = (*strides[i])[axis];
  }
  for (size_t i = 0; i < strides.size(); ++i) *strides[i] = loop.shape.empty() ? Dims{0} : merged[i];
  if (loop.shape.empty()) {
    loop.shape = {1};
    loop.reduced = {0};
  }
}

std::string tallyKey(size_t output) { return "tally" + std::to_string(output); }

}  // namespace

const Op talliedLoopOp{.name = "tallied_loop"};

std::optional<Prim> tallyOf(const Call& call, size_t output) {
  if (!call.attrs.has(tallyKey(output))) return std::nullopt;
  return static_cast<Prim>(call.attrs.integer(tallyKey(output)));
}

Attrs withTally(const Attrs& attrs, size_t output, Prim combine) {
  return attrs.with(tallyKey(output), static_cast<int64_t>(combine));
}

Loop::Loop(const Call& call) : body(call.op == &reduceOp ? reductionBody(call) : call.attrs.expr("body")) {
  const Dims& domain = call.attrs.has("domain")
                           ? call.attrs.dims("domain")
                           : (call.op == &reduceOp ? call.inputs : call.outputs)[0].shape;
  const auto access = [&](const Operand& operand) {
    return Access{operand.dtype, broadcastStrides(operand.shape, operand.strides, domain), operand.alignment};
  };
  std::ranges::transform(call.inputs, std::back_inserter(inputs), access);
  std::ranges::transform(call.outputs, std::back_inserter(outputs), access);

  std::vector<Dims*> strides;
  for (Access& input : inputs) strides.push_back(&input.strides);
  for (Access& output : outputs) strides.push_back(&output.strides);
  for (Dims& weights : body.positions) {
    weights = broadcastStrides(Dims::filled(weights.size(), 0), weights, domain);
    strides.push_back(&weights);
  }
  simplifyAxes(*this, domain, call.attrs.has("axes") ? call.attrs.dims("axes") : Dims{},
               majorityOrder(call, domain), strides);

  for (const Instr& instr : body.code) {
    Level level = Level::uniform;
    int stage = 0;
    for (int a = 0; a < instr.arity(); ++a) {
      level = std::max(level, levels[instr.args[a]]);
      stage = std::max(stage, stages[instr.args[a]]);
    }
    if (instr.prim == Prim::input) level = levelOf(inputs[instr.immediate.integer].strides);
    if (instr.prim == Prim::position) level = levelOf(body.positions[instr.immediate.integer]);
    levels.push_back(instr.prim == Prim::reduce ? Level::row : level);
    stages.push_back(instr.prim == Prim::reduce ? stage + 1 : stage);
  }
}

Loop::Level Loop::levelOf(const Dims& strides) const {
  Level level = Level::uniform;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (strides[axis] != 0)
      level = std::max(level, reduced[axis] == 1 || !reduces() ? Level::element : Level::row);
  }
  return level;
}

int Loop::passes() const {
  int count = std::max(1, std::ranges::max(stages));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (levelOf(outputs[i].strides) == Level::element) count = std::max(count, stages[body.results[i]] + 1);
  }
  return count;
}

int64_t Loop::rows() const { return shape.count() / rowLength(); }

int64_t Loop::rowLength() const {
  int64_t length = 1;
  for (int axis = 0; axis < shape.size(); ++axis) length *= reduced[axis] == 1 ? shape[axis] : 1;
  return length;
}

}  // namespace trestle
