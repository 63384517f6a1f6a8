#include "engine/planner/bundles.h"

#include <set>

#include "graph/lists.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/quantized.h"

namespace trestle {
namespace {

/// The tasks between the members that need their results, and so must follow the bundle. Nothing if a member
/// needs one of those.
std::optional<std::set<int>> followersOf(const Schedule& schedule, const std::vector<int>& members) {
  std::set<int> followers;
  std::map<int, int> writers;
  for (int number = members.front(); number <= members.back(); ++number) {
    const Task& task = schedule.tasks[number];
    const bool isMember = std::ranges::binary_search(members, number);
    for (const Place& place : joined(task.inputs, task.outputs)) {
      const auto writer = writers.find(place.buffer);
      if (writer == writers.end()) continue;
      if (isMember && followers.contains(writer->second)) return std::nullopt;
      if (!isMember) followers.insert(number);
    }
    if (!isMember && !followers.contains(number)) continue;
    for (const Place& place : task.outputs) writers[place.buffer] = number;
  }
  return followers;
}

/// The later tasks of its kind with the same first input, and then those that write its inputs.
std::vector<int> candidatesFor(const Schedule& schedule, const Uses& uses, int number) {
  const Task& task = schedule.tasks[number];
  std::vector<int> candidates;
  for (const int reader : uses.readers[task.inputs[0].buffer]) {
    if (reader > number && reader < std::ssize(schedule.tasks) &&
        schedule.tasks[reader].call.op == task.call.op)
      candidates.push_back(reader);
  }
  for (const Place& input : task.inputs) {
    const std::vector<int>& writers = uses.writers[input.buffer];
    if (writers.size() == 1 && writers[0] < number && std::ranges::count(candidates, writers[0]) == 0)
      candidates.push_back(writers[0]);
  }
  return candidates;
}

/// Returns the first place in the schedule that has changed, or the next one.
int bundleAround(Schedule& schedule, int number) {
  const Uses uses(schedule);
  Task& task = schedule.tasks[number];
  uint64_t ready = 0;
  for (size_t input = 0; input < std::min<size_t>(task.inputs.size(), 63); ++input) {
    const std::vector<int>& writers = uses.writers[task.inputs[input].buffer];
    if (writers.empty() || writers[0] > number) ready |= uint64_t{1} << input;
  }
  task.call.attrs = task.call.attrs.with("ready", static_cast<int64_t>(ready));

  std::vector<int> members{number};
  std::optional<Task> bundle;
  std::set<int> followers;
  for (const int candidate : candidatesFor(schedule, uses, number)) {
    std::vector<int> more = members;
    more.insert(std::ranges::lower_bound(more, candidate), candidate);
    const auto after = followersOf(schedule, more);
    if (auto whole = after ? linkTasks(schedule, uses, more, {&bundleOp}) : std::nullopt) {
      bundle = std::move(whole);
      members = more;
      followers = *after;
    }
  }
  if (!bundle) return number + 1;
  std::vector<Task> others;
  std::vector<Task> later{*std::move(bundle)};
  for (int other = members.front(); other <= members.back(); ++other) {
    if (!std::ranges::binary_search(members, other))
      (followers.contains(other) ? later : others).push_back(std::move(schedule.tasks[other]));
  }
  std::ranges::move(later, std::back_inserter(others));
  const auto first = schedule.tasks.begin() + members.front();
  schedule.tasks.erase(std::ranges::move(others, first).out, schedule.tasks.begin() + members.back() + 1);
  return members.front();
}

}  // namespace

const Op bundleOp{.name = "bundle"};

bool isReadyAtStart(const Call& call, size_t input) {
  return call.attrs.has("ready") && (static_cast<uint64_t>(call.attrs.integer("ready")) >> input & 1U) != 0;
}

void joinBundles(Schedule& schedule) {
  for (int number = 0; number < std::ssize(schedule.tasks);) {
    const Task& task = schedule.tasks[number];
    const bool starts = (task.call.op == &storedProductOp || task.call.op == &cachedAttentionOp) &&
                        task.context->factory.has(bundleOp);
    number = starts ? bundleAround(schedule, number) : number + 1;
  }
}

void gatherAssignments(Schedule& schedule) {
  constexpr size_t many = 4;
  constexpr int64_t small = int64_t{256} << 10;
  const Uses uses(schedule);
  std::vector<int> members;
  for (int number = 0; number < std::ssize(schedule.tasks); ++number) {
    const Task& task = schedule.tasks[number];
    if (task.call.op != &assignOp || !isUpdate(schedule, task) || task.call.inputs[2].bytes() > small)
      continue;
    if (uses.readers[task.outputs[0].buffer].back() == number &&
        uses.writers[task.outputs[0].buffer].size() == 1 && task.context->factory.has(bundleOp) &&
        schedule.buffers[task.inputs[1].buffer].isTemporary() &&
        schedule.buffers[task.inputs[2].buffer].isTemporary())
      members.push_back(number);
  }
  std::optional<Task> bundle =
      members.size() >= many ? linkTasks(schedule, uses, members, {&bundleOp}) : std::nullopt;
  if (!bundle) return;

  // The copies that only lay out their values go with them.
  const auto isMember = [&](int task) { return std::ranges::binary_search(members, task); };
  const auto onlyFeeds = [&](Place place) {
    return schedule.buffers[place.buffer].isTemporary() &&
           std::ranges::all_of(uses.readers[place.buffer], isMember);
  };
  const auto isStable = [&](Place place) { return !schedule.buffers[place.buffer].variable; };
  std::vector<Task> tasks;
  std::vector<Task> copies;
  for (int number = 0; number < std::ssize(schedule.tasks); ++number) {
    Task& task = schedule.tasks[number];
    const Call& call = task.call;
    const bool waits = task.context == bundle->context &&
                       (call.op == &mapOp || (call.op == &loopOp && call.attrs.dims("axes").empty())) &&
                       std::ranges::all_of(task.outputs, onlyFeeds) &&
                       std::ranges::all_of(task.inputs, isStable);
    if (!isMember(number)) (waits ? copies : tasks).push_back(std::move(task));
  }
  addTogether(tasks, std::move(copies));
  tasks.push_back(*std::move(bundle));
  schedule.tasks = std::move(tasks);
}

}  // namespace trestle
