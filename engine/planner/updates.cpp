// A weight is updated soon after its gradient is ready. That frees the gradient's memory, finds it in the
// cache, and on a GPU lets the update run beside the rest of the backward pass.
#include <map>
#include <numeric>

#include "engine/planner/loops.h"
#include "graph/ops/index.h"

namespace trestle {
namespace {

/// Updates are gathered until they move this many bytes, and are worth a launch.
constexpr int64_t launchBytes = int64_t{16} << 20;

/// For each task, the task that it should follow: itself, or the earliest that it can. The latter goes for
/// updates and for what they wait for: scalars such as the learning rate, rows of variables, and a
/// gradient that came late in the program for taking part of the update as its epilogue. -1 is the very
/// start.
std::vector<int> findPlaces(const Schedule& schedule) {
  const Uses uses(schedule);
  std::vector<int> places;
  for (const Task& task : schedule.tasks) {
    const auto own = static_cast<int>(places.size());
    int place = -1;
    const auto follow = [&](const std::vector<int>& others) {
      for (const int other : others) place = other < own ? std::max(place, places[other]) : place;
    };
    for (const Place& input : task.inputs) follow(uses.writers[input.buffer]);
    for (const Place& output : task.outputs) follow(uses.readers[output.buffer]);
    const bool scalars =
        std::ranges::all_of(task.call.outputs, [](const Operand& y) { return y.shape.count() == 1; });
    const bool looksUp = task.call.op == &gatherOp && schedule.buffers[task.inputs[0].buffer].variable;
    const bool feedsUpdate =
        task.call.epilogue() != nullptr &&
        std::ranges::all_of(uses.readers[task.outputs[0].buffer], [&](int reader) {
          return reader < std::ssize(schedule.tasks) && isUpdate(schedule, schedule.tasks[reader]);
        });
    places.push_back(
        isUpdate(schedule, task) || looksUp || feedsUpdate || (scalars && task.call.op != &transferOp) ? place
                                                                                                       : own);
  }
  return places;
}

}  // namespace

bool isUpdate(const Schedule& schedule, const Task& task) {
  return schedule.buffers[task.outputs.back().buffer].variable != nullptr;
}

void placeUpdates(Schedule& schedule) {
  const std::vector<int> places = findPlaces(schedule);
  std::vector<int> order(places.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int task) { return places[task]; });

  struct Pending {
    std::vector<Task> updates;
    int64_t bytes = 0;
  };
  std::map<std::string, Pending> byContext;
  std::vector<Task> tasks;
  for (const int number : order) {
    Task& task = schedule.tasks[number];
    const bool patches = task.call.op == &assignOp && isUpdate(schedule, task);
    if (patches || !isUpdate(schedule, task)) {
      for (auto& [name, pending] : byContext) {
        if (patches || pending.bytes >= launchBytes) addTogether(tasks, std::exchange(pending, {}).updates);
      }
      tasks.push_back(std::move(task));
      continue;
    }
    Pending& pending = byContext[task.context->name];
    pending.bytes += bytesMoved(task.call);
    pending.updates.push_back(std::move(task));
  }
  for (auto& [name, pending] : byContext) addTogether(tasks, std::move(pending.updates));
  schedule.tasks = std::move(tasks);
}

}  // namespace trestle
