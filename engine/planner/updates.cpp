// A weight is updated soon after its gradient is ready. That frees the gradient's memory, finds it in the
// cache, and on a GPU lets the update run beside the rest of the backward pass.
#include "engine/planner/updates.h"

#include <map>
#include <numeric>
#include <ranges>

#include "engine/planner/collectives.h"
#include "engine/planner/loops.h"
#include "engine/planner/product_loops.h"
#include "graph/ops/index.h"

namespace trestle {
namespace {

/// Updates are gathered until they move this many bytes, and are worth a launch.
constexpr int64_t launchBytes = int64_t{16} << 20;

/// Whether it is an update, or a gradient that took part of its update as an epilogue, and with it the
/// update's place in the program.
bool belongsToUpdate(const Schedule& schedule, const Uses& uses, const Task& task) {
  const auto updates = [&](int reader) {
    return reader < std::ssize(schedule.tasks) && isUpdate(schedule, schedule.tasks[reader]);
  };
  return isUpdate(schedule, task) || (task.call.epilogue() != nullptr &&
                                      std::ranges::all_of(uses.readers[task.outputs[0].buffer], updates));
}

/// Whether its results take next to no room, so that it can run early and keep no update waiting: scalars
/// such as the learning rate, ids straight from the batch, and the rows of a variable that those pick.
bool isSlight(const Schedule& schedule, const Task& task) {
  const Call& call = task.call;
  const auto isFed = [&](Place place) { return !schedule.buffers[place.buffer].isTemporary(); };
  const auto isScalar = [](const Operand& y) { return y.shape.count() == 1; };
  const bool scalars = std::ranges::all_of(call.outputs, isScalar);
  // The loop that makes ids also gives a scalar, which says whether they are in range.
  const auto isOfIds = [&](const Operand& y) { return y.dtype == DType::i64 || isScalar(y); };
  const bool ids = std::ranges::all_of(call.outputs, isOfIds) && !task.inputs.empty() &&
                   std::ranges::all_of(task.inputs, isFed);
  const bool rows = call.op == &gatherOp && schedule.buffers[task.inputs[0].buffer].variable;
  return call.op != &transferOp && (scalars || ids || rows);
}

/// For each task, the task that it should follow: itself or, for those two kinds, the earliest that it can.
/// -1 is the very start.
std::vector<int> findPlaces(const Schedule& schedule) {
  const Uses uses(schedule);
  // An exchange between ranks gets until the next one starts, so that nothing waits for it sooner than need
  // be.
  std::vector<int> arrivals(schedule.tasks.size(), -1);
  for (int task = static_cast<int>(arrivals.size()) - 1, next = -1; task >= 0; --task) {
    if (overlaps(schedule.tasks[task].call)) arrivals[task] = std::exchange(next, task);
  }
  std::vector<int> places;
  for (const Task& task : schedule.tasks) {
    const auto own = static_cast<int>(places.size());
    int place = -1;
    const auto follow = [&](const std::vector<int>& others) {
      for (const int other : others)
        place = other < own ? std::max({place, places[other], std::min(arrivals[other], own)}) : place;
    };
    for (const Place& input : task.inputs) follow(uses.writers[input.buffer]);
    for (const Place& output : task.outputs) follow(uses.readers[output.buffer]);
    places.push_back(belongsToUpdate(schedule, uses, task) || isSlight(schedule, task) ? place : own);
  }
  return places;
}

std::string replacesKey(size_t output) { return "replaces" + std::to_string(output); }

void sendToBackground(Task& task) {
  Call& call = task.call;
  call.attrs = call.attrs.with("background", int64_t{1});
  for (size_t output = 0; output < task.outputs.size(); ++output) {
    for (size_t input = 0; input < task.inputs.size(); ++input) {
      if (sameElements(call.inputs[input], task.inputs[input], call.outputs[output], task.outputs[output]))
        call.attrs = call.attrs.with(replacesKey(output), static_cast<int64_t>(input));
    }
  }
}

/// Gives the attribute `background` to an update that outweighs all the many tasks after it, which should not
/// queue behind it.
void markBackground(Schedule& schedule) {
  constexpr int many = 12;
  int64_t bytes = launchBytes;
  int count = 0;
  for (Task& task : schedule.tasks | std::views::reverse) {
    if (task.call.op == &assignOp) continue;
    if (isUpdate(schedule, task) && count >= many && bytesMoved(task.call) > bytes) sendToBackground(task);
    bytes += bytesMoved(task.call);
    ++count;
  }
}

}  // namespace

std::optional<size_t> replacedInput(const Call& call, size_t output) {
  if (!call.attrs.has(replacesKey(output))) return std::nullopt;
  return call.attrs.integer(replacesKey(output));
}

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
    if (patches || !isUpdate(schedule, task) || task.call.op == &productLoopOp) {
      for (auto& [name, pending] : byContext) {
        if (patches || (pending.bytes >= launchBytes && places[number] == number))
          addTogether(tasks, std::exchange(pending, {}).updates);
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
  markBackground(schedule);
}

}  // namespace trestle
