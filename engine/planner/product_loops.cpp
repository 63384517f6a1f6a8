#include "engine/planner/product_loops.h"

#include "engine/planner/loops.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"

namespace trestle {
namespace {

/// Whether it is row-major, with the shape of `product`.
bool follows(const Operand& operand, const Operand& product) {
  return operand.shape == product.shape && operand.isDense(allAxes(operand.shape.size()));
}

std::optional<Task> join(const Schedule& schedule, const Uses& uses, const Task& multiply, const Task& loop) {
  const Call& call = loop.call;
  const bool isPlain = call.op == &mapOp || (call.op == &loopOp && call.attrs.dims("axes").empty());
  if (!isPlain || !call.attrs.expr("body").positions.empty() || loop.context != multiply.context)
    return std::nullopt;
  const auto changes = [&](Place place) {
    return schedule.buffers[place.buffer].variable && !uses.writers[place.buffer].empty();
  };
  const auto number = std::ranges::find(loop.inputs, multiply.outputs[0]) - loop.inputs.begin();
  if (number == std::ssize(loop.inputs) || std::ranges::any_of(multiply.inputs, changes)) return std::nullopt;
  const Operand& product = call.inputs[number];
  if (product.bytes() != multiply.call.outputs[0].bytes() || !follows(product, product)) return std::nullopt;

  Task joined{{&productLoopOp,
               {{"product", int64_t{number}}},
               multiply.call.inputs,
               call.outputs,
               {multiply.call, call}},
              loop.context,
              multiply.inputs,
              loop.outputs,
              multiply.layers};
  addLayers(joined.layers, loop.layers);
  for (int i = 0; i < std::ssize(loop.inputs); ++i) {
    if (i == number) continue;
    if (call.inputs[i].shape.count() > 1 && !follows(call.inputs[i], product)) return std::nullopt;
    joined.call.inputs.push_back(call.inputs[i]);
    joined.inputs.push_back(loop.inputs[i]);
  }
  if (!std::ranges::all_of(call.outputs, [&](const Operand& output) { return follows(output, product); }) ||
      !joined.context->factory.claim(joined.call)) {
    return std::nullopt;
  }
  return joined;
}

}  // namespace

const Op productLoopOp{.name = "product_loop"};

void joinProductLoops(Schedule& schedule) {
  const Uses uses(schedule);
  for (Task& task : schedule.tasks) {
    if (task.call.op != &matmulOp || task.call.epilogue() != nullptr) continue;
    const int buffer = task.outputs[0].buffer;
    const std::vector<int>& readers = uses.readers[buffer];
    if (!schedule.buffers[buffer].isTemporary() || uses.writers[buffer].size() != 1 || readers.size() != 1 ||
        readers[0] == std::ssize(schedule.tasks)) {
      continue;
    }
    if (std::optional<Task> joined = join(schedule, uses, task, schedule.tasks[readers[0]])) {
      schedule.tasks[readers[0]] = *std::move(joined);
      task = {};
    }
  }
  std::erase_if(schedule.tasks, [](const Task& task) { return task.call.op == nullptr; });
}

}  // namespace trestle
