// Two kinds of group. The maps that only lead to new values of variables form the update phase: it runs
// last and in place. Everything else is fused greedily, in program order, with its producers and siblings.
#include <numeric>
#include <queue>
#include <ranges>
#include <set>

#include "engine/planner/loops.h"

namespace trestle {
namespace {

constexpr size_t largestGroup = 64;
constexpr int64_t largeSlice = int64_t{1} << 20;

struct Group {
  std::vector<int> members;
  std::optional<Domain> domain;
  Task task;
  /// Tasks outside the group that read its results, among those seen so far.
  std::set<int> followers;
  bool isUpdate = false;
};

class Fusion {
 public:
  explicit Fusion(Schedule& schedule) : schedule_(schedule), uses_(schedule), owner_(schedule.tasks.size()) {
    std::iota(owner_.begin(), owner_.end(), 0);
    for (const int task : owner_) {
      const Task& own = schedule.tasks[task];
      groups_.push_back({{task}, Domain::of(schedule, own), own, {}, isUpdate(schedule, own)});
    }
  }

  void run() {
    findUpdates();
    for (int task = 0; task < std::ssize(owner_); ++task) {
      if (!groupOf(task).isUpdate) place(task);
    }
    std::vector<Task> tasks = sortedGroups();
    delayLarge(tasks);
    addUpdates(tasks);
    schedule_.tasks = std::move(tasks);
  }

 private:
  Group& groupOf(int task) { return groups_[owner_[task]]; }

  std::vector<int> producersOf(const Task& task) const {
    std::vector<int> producers;
    for (const Place& place : task.inputs) {
      if (!schedule_.buffers[place.buffer].isTemporary()) continue;
      // An assignOp is a writer of what it reads.
      std::ranges::copy_if(uses_.writers[place.buffer], std::back_inserter(producers),
                           [&](int writer) { return &schedule_.tasks[writer] != &task; });
    }
    return producers;
  }

  /// Makes one group of several, if they fit in a loop that their context claims.
  bool merge(const std::set<int>& ids) {
    const int first = *ids.begin();
    Group merged{{}, groups_[first].domain};
    for (const int id : ids) {
      const Group& group = groups_[id];
      if (!merged.domain || !group.domain || group.task.context != groups_[first].task.context) return false;
      merged.domain = merged.domain->joinedWith(*group.domain);
      merged.members.insert(merged.members.end(), group.members.begin(), group.members.end());
      merged.followers.insert(group.followers.begin(), group.followers.end());
      merged.isUpdate = merged.isUpdate || group.isUpdate;
    }
    if (!merged.domain || merged.members.size() > largestGroup || hasDetour(ids, merged.followers))
      return false;
    std::ranges::sort(merged.members);
    std::optional<Task> task = joinTasks(schedule_, uses_, merged.members, *merged.domain);
    if (!task) return false;
    merged.task = *std::move(task);
    for (const int id : ids) groups_[id] = {};
    for (const int member : merged.members) {
      owner_[member] = first;
      merged.followers.erase(member);
    }
    groups_[first] = std::move(merged);
    return true;
  }

  /// Whether a path leaves these groups and comes back: joined, they would wait for themselves.
  bool hasDetour(const std::set<int>& ids, const std::set<int>& followers) const {
    std::set<int> seen;
    std::vector<int> pending;
    const auto visit = [&](int task) {
      if (!ids.contains(owner_[task]) && seen.insert(owner_[task]).second) pending.push_back(owner_[task]);
    };
    for (const int task : followers) visit(task);
    while (!pending.empty()) {
      const Group& group = groups_[pending.back()];
      pending.pop_back();
      for (const int task : group.followers) {
        if (ids.contains(owner_[task])) return true;
        visit(task);
      }
    }
    return false;
  }

  /// Grows the update groups backwards over the maps that nothing else reads.
  void findUpdates() {
    for (int task = static_cast<int>(owner_.size()) - 1; task >= 0; --task) {
      const std::optional<Domain> domain = groups_[task].domain;
      if (groupOf(task).isUpdate || !domain || !domain->axes.empty()) continue;
      std::set<int> ids{task};
      const auto updates = [&](int reader) {
        if (reader == std::ssize(owner_)) return false;
        ids.insert(owner_[reader]);
        return groupOf(reader).isUpdate;
      };
      if (std::ranges::all_of(uses_.readers[schedule_.tasks[task].outputs[0].buffer], updates)) merge(ids);
    }
  }

  void place(int task) {
    const Task& own = schedule_.tasks[task];
    std::vector<int> candidates = producersOf(own);
    for (const int producer : candidates) groupOf(producer).followers.insert(task);
    const std::optional<Domain> domain = groups_[task].domain;
    if (!domain) return;
    // A sibling, the last task to read one of the same large inputs, would save reading it twice.
    for (size_t i = 0; i < own.inputs.size(); ++i) {
      const std::vector<int>& readers = uses_.readers[own.inputs[i].buffer];
      const auto self = std::ranges::lower_bound(readers, task);
      // Large slices of one buffer have nothing to share, and the first would wait for the last.
      const bool isPart = own.call.inputs[i].bytes() >= largeSlice && self != readers.begin() &&
                          std::ranges::count(schedule_.tasks[*(self - 1)].inputs, own.inputs[i]) == 0;
      if (self != readers.begin() && own.call.inputs[i].shape == domain->shape && !isPart)
        candidates.push_back(*(self - 1));
    }
    for (const int candidate : candidates) {
      if (owner_[candidate] != owner_[task] && !groupOf(candidate).isUpdate)
        merge({owner_[candidate], owner_[task]});
    }
  }

  /// The groups outside the update phase, as near to program order as their dependencies allow.
  std::vector<Task> sortedGroups() {
    std::vector<int> waiting(groups_.size());
    for (const Group& group : groups_) {
      for (const int follower : group.followers) ++waiting[owner_[follower]];
    }
    std::priority_queue<int, std::vector<int>, std::greater<>> ready;  // Each group's last member.
    for (size_t id = 0; id < groups_.size(); ++id) {
      if (!groups_[id].members.empty() && !groups_[id].isUpdate && waiting[id] == 0)
        ready.push(groups_[id].members.back());
    }
    std::vector<Task> tasks;
    while (!ready.empty()) {
      Group& group = groupOf(ready.top());
      ready.pop();
      tasks.push_back(std::move(group.task));
      for (const int follower : group.followers) {
        if (--waiting[owner_[follower]] == 0) ready.push(groupOf(follower).members.back());
      }
    }
    return tasks;
  }

  /// A loop stands where its last member did, perhaps far behind a task that it reads. If that task makes
  /// much out of little, as a product does with a chunk of logits, it moves up to its reader.
  void delayLarge(std::vector<Task>& tasks) const {
    constexpr int64_t large = int64_t{32} << 20;
    for (size_t number = tasks.size(); number-- > 0;) {
      const auto task = tasks.begin() + static_cast<int64_t>(number);
      const int buffer = task->outputs[0].buffer;
      int64_t held = 0;
      for (size_t i = 0; i < task->inputs.size(); ++i)
        held += schedule_.buffers[task->inputs[i].buffer].isTemporary() ? task->call.inputs[i].bytes() : 0;
      if (task->outputs.size() > 1 || uses_.writers[buffer].size() != 1 ||
          schedule_.buffers[buffer].bytes < std::max(large, 4 * held))
        continue;
      const auto reader = std::find_if(task, tasks.end(), [&](const Task& other) {
        return std::ranges::count(other.inputs, buffer, &Place::buffer) > 0;
      });
      if (reader != tasks.end()) std::rotate(task, task + 1, reader);
    }
  }

  /// An update may read a variable that is being written only at the element that it writes itself.
  /// For any other such read it gets a copy, taken before the phase, and so the updates are independent.
  void addUpdates(std::vector<Task>& tasks) {
    std::vector<Task> updates;
    for (Group& group : groups_) {
      if (!group.isUpdate) continue;
      Task& task = group.task;
      for (size_t i = 0; i < task.inputs.size(); ++i) {
        Operand& operand = task.call.inputs[i];
        const int buffer = task.inputs[i].buffer;
        bool safe = !schedule_.buffers[buffer].variable || uses_.writers[buffer].empty();
        for (size_t o = 0; o < task.outputs.size(); ++o) {
          safe = safe || sameElements(operand, task.inputs[i], task.call.outputs[o], task.outputs[o]);
        }
        if (safe) continue;
        const Operand& whole = schedule_.tasks[uses_.writers[buffer][0]].call.outputs[0];
        task.inputs[i].buffer = static_cast<int>(schedule_.buffers.size());
        schedule_.buffers.push_back(
            {task.context, byteSize(whole.dtype, extent(whole.shape, whole.strides))});
        tasks.push_back(
            {copyCall(whole, whole), task.context, {{buffer}}, {{task.inputs[i].buffer}}, task.layers});
      }
      updates.push_back(std::move(task));
    }
    std::ranges::move(updates, std::back_inserter(tasks));
  }

  Schedule& schedule_;
  Uses uses_;
  /// Each task's group, which is numbered like one of its members.
  std::vector<int> owner_;
  std::vector<Group> groups_;
};

}  // namespace

void fuse(Schedule& schedule) { Fusion(schedule).run(); }

}  // namespace trestle
