#include "engine/planner/stretches.h"

#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

constexpr size_t longestStretch = 64;

/// The tasks from `first` up to `last` as one, if their context claims that.
std::optional<Task> stretchOf(const Schedule& schedule, const Uses& uses, size_t first, size_t last,
                              int64_t samples) {
  std::vector<int> members;
  for (size_t task = first; task < last; ++task) {
    const Op* op = schedule.tasks[task].call.op;
    if (op != &matmulOp && op != &mapOp && op != &reduceOp && op != &loopOp) return std::nullopt;
    members.push_back(static_cast<int>(task));
  }
  return linkTasks(schedule, uses, members, {&stretchOp, {{"samples", samples}}});
}

}  // namespace

const Op stretchOp{.name = "stretch"};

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
