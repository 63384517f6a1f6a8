#include "engine/stretch.h"

#include <span>

#include "engine/planner/loops.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

constexpr size_t longestStretch = 64;

std::string linkKey(size_t operand) { return "link" + std::to_string(operand); }

/// The tasks from `first` up to `last` as one, if their context claims that.
std::optional<Task> stretchOf(const Schedule& schedule, const Uses& uses, size_t first, size_t last,
                              int64_t samples) {
  const std::span members = std::span(schedule.tasks).subspan(first, last - first);
  Task whole{{&stretchOp, {{"samples", samples}}}, members[0].context};
  std::vector<Place> own;
  for (const Task& task : members) {
    const Op* op = task.call.op;
    if (task.context != whole.context ||
        (op != &matmulOp && op != &mapOp && op != &reduceOp && op != &loopOp))
      return std::nullopt;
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
      if (!schedule.buffers[buffer].isTemporary() || uses.writers[buffer].size() != 1) return std::nullopt;
      const bool leaves =
          !uses.readers[buffer].empty() && std::cmp_greater_equal(uses.readers[buffer].back(), last);
      (leaves ? whole.outputs : own).push_back(task.outputs[i]);
      if (leaves) whole.call.outputs.push_back(task.call.outputs[i]);
    }
    addLayers(whole.layers, task.layers);
  }
  const std::vector<Place> places = joined(joined(whole.inputs, whole.outputs), own);
  for (const Task& task : members) {
    Call& part = whole.call.parts.emplace_back(task.call);
    size_t operand = 0;
    for (const Place& place : joined(task.inputs, task.outputs))
      part.attrs = part.attrs.with(linkKey(operand++), std::ranges::find(places, place) - places.begin());
  }
  if (whole.outputs.empty() || !whole.context->factory.claim(whole.call)) return std::nullopt;
  return whole;
}

}  // namespace

const Op stretchOp{.name = "stretch"};

int64_t linkOf(const Call& part, size_t operand) { return part.attrs.integer(linkKey(operand)); }

void joinStretches(Schedule& schedule, int64_t samples) {
  const Uses uses(schedule);
  const size_t count = schedule.tasks.size();
  std::vector<bool> fits(count);
  for (size_t i = 0; i < count; ++i)
    fits[i] =
        schedule.tasks[i].context->factory.has(stretchOp) && stretchOf(schedule, uses, i, i + 1, samples);
  std::vector<Task> tasks;
  for (size_t first = 0, last = 0; first < count; first = last) {
    while (last < count && last - first < longestStretch && fits[last]) ++last;
    std::optional<Task> whole;
    while (last > first + 1 && !(whole = stretchOf(schedule, uses, first, last, samples))) --last;
    last = std::max(last, first + 1);
    tasks.push_back(whole.value_or(schedule.tasks[first]));
  }
  schedule.tasks = std::move(tasks);
}

}  // namespace trestle
