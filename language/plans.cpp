#include "language/plans.h"

#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "graph/recent.h"
#include "model/runner.h"

namespace trestle {

void overwrite(Program& program, const std::shared_ptr<Variable>& variable, const Tensor& index,
               const Tensor& rows) {
  const Tensor old = variable->tensor();
  const Tensor places = reshape(index, {-1});
  const Tensor values = reshape(cast(rows, old.dtype()), old.shape().with(0, index.count()));
  Tensor updated = makeNode(assignOp, {old, places, values}, {{"axis", int64_t{0}}}, {old.type()})[0];
  if (!isClaimed(updated.node())) {
    const Tensor ones = full({DType::f32, Dims::filled(old.rank(), 1).with(0, index.count())}, 1);
    updated = mapAs(old.type(), select, scatterAdd(ones, places, 0, old.size(0)),
                    scatterAdd(values, places, 0, old.size(0)), old);
  }
  program.updates.push_back({variable, updated});
}

Array unused(const Dims& shape) { return {shape, std::vector<int64_t>(shape.count(), -1)}; }

Tensors addInputs(Program& program, const std::vector<Array>& examples) {
  for (const Array& example : examples) program.inputs.push_back(placeholder(example.type()));
  return program.inputs;
}

void run(Plan& plan, const std::vector<Array>& inputs) {
  std::vector<std::span<const std::byte>> bytes;
  for (const Array& input : inputs) bytes.push_back(input.bytes());
  plan.feed(bytes);
  plan.run();
}

Plan& Plans::get(const std::string& key, const std::vector<Array>& idle,
                 const std::function<Program()>& write) {
  std::erase_if(plans_, [](const auto& entry) { return entry.second.isOutdated(); });
  const auto began = std::chrono::steady_clock::now();
  if (bringToFront(plans_, most_, [&](const auto& entry) { return entry.first == key; }))
    return plans_.front().second;
  const SiteScope scope(runner_->network.home());
  Plan& made = plans_
                   .emplace_front(std::piecewise_construct, std::tuple(key),
                                  std::forward_as_tuple(runner_->runtime, write()))
                   .second;
  if (!idle.empty()) run(made, idle);
  runner_->runtime.synchronize();
  setupTime_ += std::chrono::steady_clock::now() - began;
  return made;
}

}  // namespace trestle
