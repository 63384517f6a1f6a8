#include "engine/planner/copies.h"

#include "engine/planner/loops.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

bool isCopy(const Call& call) {
  return call.op == &mapOp && call.inputs.size() == 1 && call.attrs.expr("body").code.size() == 1 &&
         call.inputs[0].dtype == call.outputs[0].dtype && call.inputs[0].shape == call.outputs[0].shape;
}

/// Whether the task only puts a whole temporary buffer into another with a different layout.
bool isRelayout(const Schedule& schedule, const Task& task) {
  return isCopy(task.call) && Domain::of(schedule, task) &&
         schedule.buffers[task.inputs[0].buffer].isTemporary() &&
         schedule.buffers[task.outputs[0].buffer].isTemporary();
}

/// Where the copy puts the elements of `made`, which it reads whole but perhaps in another shape. Nothing if
/// no strides can say that.
std::optional<Operand> afterCopy(Operand made, const Call& copy) {
  const Operand& from = copy.inputs[0];
  if (from.dtype != made.dtype || from.bytes() != made.bytes() || !from.isDense()) return std::nullopt;
  made.alignment = copy.outputs[0].alignment;
  for (int axis = 0; axis < made.shape.size(); ++axis) {
    int64_t& stride = made.strides[axis];
    const auto holds = [&](int64_t outer) {
      return from.shape[outer] > 1 && stride % from.strides[outer] == 0 &&
             stride * made.shape[axis] <= from.strides[outer] * from.shape[outer];
    };
    if (made.shape[axis] == 1) continue;
    const Dims axes = allAxes(from.shape.size());
    const auto* const outer = std::ranges::find_if(axes, holds);
    if (outer == axes.end()) return std::nullopt;
    stride = stride / from.strides[*outer] * copy.outputs[0].strides[*outer];
  }
  return made;
}

/// Has the kernel that made the copy's input write its output instead, if it can.
bool redirect(Schedule& schedule, const Uses& uses, const Task& copy) {
  if (!isCopy(copy.call)) return false;
  const int buffer = copy.inputs[0].buffer;
  if (uses.readers[buffer].size() != 1 || uses.writers[buffer].size() != 1) return false;
  Task& writer = schedule.tasks[uses.writers[buffer][0]];
  const auto output = std::ranges::find(writer.outputs, copy.inputs[0]) - writer.outputs.begin();
  if (!writer.call.attrs.has(spreadsOutputs) || output == std::ssize(writer.outputs)) return false;
  const std::optional<Operand> moved = afterCopy(writer.call.outputs[output], copy.call);
  if (!moved) return false;
  Call call = writer.call;
  call.outputs[output] = *moved;
  if (!writer.context->factory.claim(call)) return false;
  writer.call.outputs[output] = *moved;
  writer.outputs[output] = copy.outputs[0];
  return true;
}

}  // namespace

void foldConcats(Schedule& schedule) {
  const Uses uses(schedule);
  for (Task& task : schedule.tasks) {
    if (task.call.op != &togetherOp) continue;
    // So far only a concatenation has parts, and each is a copy from one operand to another.
    std::vector<Task> left;
    for (size_t i = 0; i < task.call.parts.size(); ++i) {
      Task part{task.call.parts[i], task.context, {task.inputs[i]}, {task.outputs[i]}, task.layers};
      if (!redirect(schedule, uses, part)) left.push_back(std::move(part));
    }
    if (left.size() == task.call.parts.size()) continue;
    std::vector<Task> joined;
    addTogether(joined, std::move(left));
    task = joined.empty() ? Task{} : joined[0];  // Fewer parts than were claimed are one call too.
  }
  std::erase_if(schedule.tasks, [](const Task& task) { return task.call.op == nullptr; });
}

void reuseInputs(Schedule& schedule) {
  Uses uses(schedule);
  for (int number = 0; number < std::ssize(schedule.tasks); ++number) {
    Task& task = schedule.tasks[number];
    if (!task.call.attrs.has(overwritesInputs)) continue;
    const auto isWhole = [&](const Operand& operand, Place place) {
      const Buffer& buffer = schedule.buffers[place.buffer];
      return operand.shape == task.call.attrs.dims("domain") && buffer.isTemporary() &&
             buffer.bytes == operand.bytes() && std::ranges::count(schedule.outputs, place.buffer) == 0;
    };
    for (size_t o = 0; o < task.outputs.size(); ++o) {
      for (size_t i = 0; i < task.inputs.size(); ++i) {
        const Operand& input = task.call.inputs[i];
        const Operand& output = task.call.outputs[o];
        const int old = task.outputs[o].buffer;
        const int reused = task.inputs[i].buffer;
        if (!isWhole(input, task.inputs[i]) || !isWhole(output, task.outputs[o]) ||
            input.bytes() != output.bytes() || !sameLayout(input.shape, input.strides, output.strides) ||
            uses.readers[reused].back() != number || std::ranges::count(uses.readers[reused], number) != 1 ||
            uses.writers[old].size() != 1) {
          continue;
        }
        task.outputs[o].buffer = reused;
        for (const int reader : uses.readers[old]) {
          for (Place& place : schedule.tasks[reader].inputs)
            place.buffer = place.buffer == old ? reused : place.buffer;
        }
        uses = Uses(schedule);
      }
    }
  }
}

void foldCopies(Schedule& schedule) {
  Uses uses(schedule);
  for (Task& copy : schedule.tasks) {
    if (!isRelayout(schedule, copy)) continue;
    const int buffer = copy.inputs[0].buffer;
    if (uses.readers[buffer].size() != 1 || uses.writers[buffer].size() != 1) continue;
    Task& writer = schedule.tasks[uses.writers[buffer][0]];
    if (!writer.context->factory.takesAnyOutputLayout(writer.call.op)) continue;
    for (size_t i = 0; i < writer.outputs.size(); ++i) {
      if (!sameElements(writer.call.outputs[i], writer.outputs[i], copy.call.inputs[0], copy.inputs[0]))
        continue;
      writer.call.outputs[i] = copy.call.outputs[0];
      writer.outputs[i] = copy.outputs[0];
      uses.writers[copy.outputs[0].buffer] = uses.writers[buffer];  // Another copy may follow this one.
      copy.call.op = nullptr;
    }
  }
  std::erase_if(schedule.tasks, [](const Task& task) { return task.call.op == nullptr; });
}

}  // namespace trestle
