#include "engine/planner/linked.h"

#include "graph/lists.h"

namespace trestle {
namespace {

std::string linkKey(size_t operand) { return "link" + std::to_string(operand); }

}  // namespace

int64_t linkOf(const Call& part, size_t operand) { return part.attrs.integer(linkKey(operand)); }

std::optional<Task> linkTasks(const Schedule& schedule, const Uses& uses, const std::vector<int>& members,
                              Call head) {
  Task whole{std::move(head), schedule.tasks[members[0]].context};
  std::vector<Place> own;
  const auto isMember = [&](int task) { return std::ranges::binary_search(members, task); };
  for (const int member : members) {
    const Task& task = schedule.tasks[member];
    if (task.context != whole.context) return std::nullopt;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      const Place place = task.inputs[i];
      const bool inside = std::ranges::count(joined(own, whole.outputs), place.buffer, &Place::buffer) > 0;
      if (inside && place.offset != 0) return std::nullopt;
      if (inside || std::ranges::count(whole.inputs, place) > 0) continue;
      whole.inputs.push_back(place);
      whole.call.inputs.push_back(task.call.inputs[i]);
    }
    for (size_t i = 0; i < task.outputs.size(); ++i) {
      const int buffer = task.outputs[i].buffer;
      const bool isTemporary = schedule.buffers[buffer].isTemporary();
      if ((!isTemporary && task.call.op != &assignOp) || uses.writers[buffer].size() != 1)
        return std::nullopt;
      const bool leaves = !isTemporary || !std::ranges::all_of(uses.readers[buffer], isMember);
      (leaves ? whole.outputs : own).push_back(task.outputs[i]);
      if (leaves) whole.call.outputs.push_back(task.call.outputs[i]);
    }
    addLayers(whole.layers, task.layers);
  }
  const std::vector<Place> places = joined(joined(whole.inputs, whole.outputs), own);
  for (const int member : members) {
    const Task& task = schedule.tasks[member];
    Call& part = whole.call.parts.emplace_back(task.call);
    size_t operand = 0;
    for (const Place& place : joined(task.inputs, task.outputs))
      part.attrs = part.attrs.with(linkKey(operand++), std::ranges::find(places, place) - places.begin());
  }
  if (whole.outputs.empty() || !whole.context->factory.claim(whole.call)) return std::nullopt;
  return whole;
}

}  // namespace trestle
