// Trades time for memory. A value that only waits while memory is fullest, as an activation waits for the
// backward pass, is dropped, and its task runs again just before the next reader. Cheap and large go first.
#include <cmath>
#include <numeric>

#include "engine/loop.h"
#include "engine/planner/loops.h"
#include "engine/planner/product_loops.h"
#include "graph/ops/attention.h"
#include "graph/ops/collective.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/recurrence.h"

namespace trestle {
namespace {

/// The most tasks that run again for one value.
constexpr size_t longestRecipe = 6;

/// Roughly its time, in bytes. The root is exact for a matrix product, and near enough for the rest.
double costOf(const Task& task) {
  const Call& call = task.call;
  const auto bytes = static_cast<double>(bytesMoved(call));
  const auto count = [](const Operand& x) { return static_cast<double>(x.shape.count()); };
  // A GPU's matrix units come near their peak in dense products of narrow floats, and not in convolutions.
  const bool isDense = isDenseProduct(call);
  const auto width = static_cast<double>(call.inputs.empty() ? 4 : byteSize(call.inputs[0].dtype, 1));
  const double onDevice = isDense && width < 4 ? 256 / width : 32;
  const double termsPerByte = task.context->isHost() ? 2 : onDevice;
  if (call.op == &attentionOp)
    return bytes + (2 * count(call.inputs[0]) * static_cast<double>(call.inputs[1].shape[2]) / termsPerByte);
  if (!isDense && !isRecurrence(call.op) && withoutGroups(call.op) == nullptr) return bytes;
  const auto steps = static_cast<double>(isRecurrence(call.op) ? call.attrs.integer("steps") : 1);
  return bytes +
         (std::sqrt(count(call.inputs[0]) * count(call.inputs[1]) * count(call.outputs.back()) * steps) /
          termsPerByte);
}

/// How to make a buffer's value again before task `before`.
struct Recipe {
  int buffer = 0;
  int before = 0;
  std::vector<int> tasks;
  double cost = 0;
  int64_t bytes = 0;
  bool rides = false;
};

class Shrinking {
 public:
  explicit Shrinking(Schedule& schedule)
      : schedule_(schedule), uses_(schedule), values_(schedule.buffers.size()) {
    std::iota(values_.begin(), values_.end(), 0);
    measure();
  }

  int64_t peak() const { return held_[fullest_]; }

  /// Drops one value that is held at the fullest point, if that can be done for `budget` or less.
  bool dropOne(double& budget, bool hard) {
    std::optional<Recipe> best;
    const auto gain = [&](const Recipe& recipe) {
      return static_cast<double>(schedule_.buffers[recipe.buffer].bytes) / recipe.cost;
    };
    for (int buffer = 0; buffer < std::ssize(schedule_.buffers); ++buffer) {
      const std::vector<int>& readers = uses_.readers[buffer];
      const auto next = std::ranges::lower_bound(readers, fullest_);
      // Smaller values are not worth a launch.
      if (!schedule_.buffers[buffer].isTemporary() || schedule_.buffers[buffer].bytes * 512 < peak() ||
          next == readers.begin() || next == readers.end() || *next == fullest_ ||
          readers.back() == std::ssize(held_)) {
        continue;
      }
      Recipe recipe{buffer, *next};
      if (!add(recipe, buffer, 0)) continue;
      recipe.rides = ridesAlong(recipe);
      if (recipe.rides) recipe.cost = static_cast<double>(recipe.bytes);
      // Where memory comes that cheaply, dearer memory is not taken unasked.
      if (!hard && hasRidden_ && !recipe.rides) continue;
      if (recipe.cost > budget) continue;
      if (held_[recipe.before] + recipe.bytes - schedule_.buffers[buffer].bytes >= peak()) continue;
      if (!best || gain(recipe) > gain(*best)) best = std::move(recipe);
    }
    if (!best) return false;
    budget -= best->cost;
    hasRidden_ = hasRidden_ || best->rides;
    follow(*best);
    uses_ = Uses(schedule_);
    measure();
    return true;
  }

 private:
  int lastUse(int buffer) const {
    return uses_.readers[buffer].empty() ? uses_.writers[buffer].back() : uses_.readers[buffer].back();
  }

  void measure() {
    held_.assign(schedule_.tasks.size() + 2, 0);
    versions_.assign(values_.size(), {});
    for (int buffer = 0; buffer < std::ssize(schedule_.buffers); ++buffer) {
      if (!schedule_.buffers[buffer].isTemporary() || uses_.writers[buffer].empty()) continue;
      held_[uses_.writers[buffer][0]] += schedule_.buffers[buffer].bytes;
      held_[lastUse(buffer) + 1] -= schedule_.buffers[buffer].bytes;
      versions_[values_[buffer]].push_back(buffer);
    }
    std::partial_sum(held_.begin(), held_.end(), held_.begin());
    held_.resize(schedule_.tasks.size());
    fullest_ = static_cast<int>(std::ranges::max_element(held_) - held_.begin());
  }

  /// A buffer with this one's value just before that task, or -1. A small one is simply kept until then.
  int holder(int buffer, int task) const {
    if (!schedule_.buffers[buffer].isTemporary() || schedule_.buffers[buffer].bytes * 4096 < peak())
      return buffer;
    for (const int version : versions_[values_[buffer]]) {
      if (uses_.writers[version].back() < task && lastUse(version) >= task) return version;
    }
    return -1;
  }

  /// Adds the buffer's writer, after those of its inputs that are gone by then.
  bool add(Recipe& recipe, int buffer, size_t depth) const {
    if (uses_.writers[buffer].size() != 1 || depth == longestRecipe) return false;
    const int writer = uses_.writers[buffer][0];
    if (std::ranges::count(recipe.tasks, writer) > 0) return true;
    const Task& task = schedule_.tasks[writer];
    if (task.call.op == &transferOp || isCollective(task.call.op)) return false;
    for (const Place& input : task.inputs) {
      const std::vector<int>& writers = uses_.writers[input.buffer];
      if (schedule_.buffers[input.buffer].variable && !writers.empty() && writers[0] < recipe.before)
        return false;
      if (holder(input.buffer, recipe.before) < 0 && !add(recipe, input.buffer, depth + 1)) return false;
    }
    recipe.tasks.push_back(writer);
    recipe.cost += costOf(task);
    for (const Place& output : task.outputs) recipe.bytes += schedule_.buffers[output.buffer].bytes;
    return recipe.tasks.size() <= longestRecipe;
  }

  /// Whether it is a loop over one value that a loop behind a product reads at about the same time, as an
  /// activation's gradient does. joinProductLoops then makes one kernel of them, and only storing costs more.
  bool ridesAlong(const Recipe& recipe) const {
    const Task& task = schedule_.tasks[recipe.tasks[0]];
    const auto isOnePass = [](const Call& call) {
      return call.attrs.has("domain") ? Loop(call).passes() == 1 : call.op == &mapOp;
    };
    const auto isLarge = [](const Operand& x) { return x.shape.count() > 1; };
    if (recipe.tasks.size() > 1 || !isOnePass(task.call) ||
        std::ranges::count_if(task.call.inputs, isLarge) != 1 || task.context->isHost() ||
        !task.context->factory.has(productLoopOp)) {
      return false;
    }
    const Place value =
        task.inputs[std::ranges::find_if(task.call.inputs, isLarge) - task.call.inputs.begin()];
    const auto isProduct = [&](Place input) {
      const std::vector<int>& writers = uses_.writers[input.buffer];
      return input != value && !writers.empty() && isDenseProduct(schedule_.tasks[writers[0]].call);
    };
    return std::ranges::any_of(uses_.readers[value.buffer], [&](int reader) {
      return std::abs(reader - recipe.before) < nearTasks && reader < std::ssize(schedule_.tasks) &&
             isOnePass(schedule_.tasks[reader].call) &&
             std::ranges::any_of(schedule_.tasks[reader].inputs, isProduct);
    });
  }

  void follow(const Recipe& recipe) {
    std::map<int, int> fresh;
    std::vector<Task> again;
    for (const int number : recipe.tasks) {
      Task& task = again.emplace_back(schedule_.tasks[number]);
      for (Place& input : task.inputs)
        input.buffer =
            fresh.contains(input.buffer) ? fresh[input.buffer] : holder(input.buffer, recipe.before);
      for (Place& output : task.outputs) {
        const auto [entry, isNew] =
            fresh.try_emplace(output.buffer, static_cast<int>(schedule_.buffers.size()));
        if (isNew) {
          schedule_.buffers.push_back(schedule_.buffers[output.buffer]);
          values_.push_back(values_[output.buffer]);
        }
        output.buffer = entry->second;
      }
    }
    for (const int reader : uses_.readers[recipe.buffer]) {
      for (Place& input : schedule_.tasks[reader].inputs) {
        if (reader >= recipe.before && input.buffer == recipe.buffer) input.buffer = fresh[recipe.buffer];
      }
    }
    schedule_.tasks.insert(schedule_.tasks.begin() + recipe.before, again.begin(), again.end());
  }

  Schedule& schedule_;
  Uses uses_;
  /// For each buffer, the first that had its value; and for each of those, all that have it.
  std::vector<int> values_;
  std::vector<std::vector<int>> versions_;
  /// The temporary bytes at each task.
  std::vector<int64_t> held_;
  int fullest_ = 0;
  bool hasRidden_ = false;
};

}  // namespace

void shrink(Schedule& schedule, bool hard) {
  if (schedule.tasks.empty()) return;
  Schedule trial = schedule;
  Shrinking shrinking(trial);
  const int64_t negligible = hard ? 0 : int64_t{64} << 20;
  double budget = 0;
  for (const Task& task : schedule.tasks) budget += costOf(task) * (hard ? 0.4 : 0.03);
  // Each round looks at every task, so a huge graph gets fewer.
  int64_t rounds = 4'000'000 / std::ssize(schedule.tasks);
  for (int64_t least = shrinking.peak();
       rounds-- > 0 && least > negligible && shrinking.dropOne(budget, hard);) {
    if (shrinking.peak() >= least) continue;
    least = shrinking.peak();
    schedule = trial;
  }
}

}  // namespace trestle
