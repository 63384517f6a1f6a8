#include "engine/planner/loops.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

/// Whether the task only puts a whole temporary buffer into another with a different layout.
bool isRelayout(const Schedule& schedule, const Task& task) {
  const Call& call = task.call;
  return call.op == &mapOp && call.inputs.size() == 1 && call.attrs.expr("body").code.size() == 1 &&
         call.inputs[0].dtype == call.outputs[0].dtype && call.inputs[0].shape == call.outputs[0].shape &&
         Domain::of(schedule, task) && schedule.buffers[task.inputs[0].buffer].isTemporary() &&
         schedule.buffers[task.outputs[0].buffer].isTemporary();
}

}  // namespace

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
