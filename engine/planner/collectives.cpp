#include "engine/planner/collectives.h"

#include "engine/planner/arena.h"
#include "engine/planner/loops.h"
#include "graph/error.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

Operand flat(DType dtype, int64_t bytes) { return Operand::dense({dtype, {bytes / byteSize(dtype, 1)}}); }

class Packing {
 public:
  explicit Packing(Schedule& schedule) : schedule_(schedule), uses_(schedule) {
    std::vector<Task> tasks = std::exchange(schedule.tasks, {});
    for (Task& task : tasks) {
      if (isCollective(task.call.op)) {
        add(std::move(task));
      } else if (waitsForBucket(task, tasks)) {
        const int term = task.outputs[0].buffer;
        widenings_.emplace(term, std::move(task));
      } else {
        schedule.tasks.push_back(std::move(task));
      }
    }
    for (Task& task : schedule.tasks) {
      for (auto* places : {&task.inputs, &task.outputs}) {
        for (Place& place : *places) {
          const auto home = homes_.find(place.buffer);
          if (home != homes_.end()) place = {home->second.buffer, home->second.offset + place.offset};
        }
      }
    }
  }

 private:
  /// Where launches overlap, the maps that widen a bucket's gradients are one launch. Each by itself would
  /// come between a gradient and whatever next takes its memory.
  bool waitsForBucket(const Task& task, const std::vector<Task>& tasks) const {
    if (!task.context->isConcurrent() || task.call.op != &mapOp || task.inputs.size() != 1) return false;
    const auto isWrittenOnce = [&](Place place) {
      return schedule_.buffers[place.buffer].isTemporary() && uses_.writers[place.buffer].size() == 1;
    };
    const Place term = task.outputs[0];
    if (!isWrittenOnce(task.inputs[0]) || !isWrittenOnce(term) || uses_.readers[term.buffer].empty())
      return false;
    const int number = uses_.readers[term.buffer][0];
    if (number == std::ssize(tasks) || tasks[number].call.op != &allReduceOp) return false;
    const Task& reader = tasks[number];
    const auto input = std::ranges::find(reader.inputs, term.buffer, &Place::buffer);
    return isExclusive(reader.call.inputs[input - reader.inputs.begin()], *input);
  }

  void add(Task task) {
    const size_t count = task.outputs.size() - 1;
    Call& call = task.call;
    std::vector<Task> after;
    if (call.op == &allReduceOp) {
      const auto bucket = static_cast<int>(schedule_.buffers.size());
      std::vector<Task> before;
      int64_t end = 0;
      for (size_t i = 0; i < count; ++i) {
        const Operand& term = call.inputs[i];
        const Place place{bucket, aligned(end)};
        end = place.offset + term.bytes();
        const auto copy = [&](Place from, Place to) {
          return Task{copyCall(term, term), task.context, {from}, {to}, task.layers};
        };
        if (auto widening = widenings_.extract(task.inputs[i].buffer))
          before.push_back(std::move(widening.mapped()));
        if (!isExclusive(term, task.inputs[i]) || !homes_.emplace(task.inputs[i].buffer, place).second)
          before.push_back(copy(task.inputs[i], place));
        if (std::ranges::count(schedule_.outputs, task.outputs[i].buffer) > 0) {
          after.push_back(copy(place, task.outputs[i]));
        } else {
          homes_.emplace(task.outputs[i].buffer, place);
        }
      }
      schedule_.buffers.push_back({task.context, end});
      addTogether(schedule_.tasks, std::move(before));
      call.inputs = call.outputs = {flat(call.inputs[0].dtype, end)};
      task.inputs = task.outputs = {{bucket}};
    } else {
      for (auto* operands : {&call.inputs, &call.outputs})
        *operands = {flat(operands->front().dtype, operands->front().bytes())};
      task.inputs.resize(1);
      task.outputs.resize(1);
    }
    if (!task.context->factory.claim(call)) call.attrs = call.attrs.with("on_host", int64_t{1});
    schedule_.tasks.push_back(std::move(task));
    addTogether(schedule_.tasks, std::move(after));
  }

  /// Whether the operand is a whole buffer that nothing else reads.
  bool isExclusive(const Operand& operand, Place place) const {
    const Buffer& buffer = schedule_.buffers[place.buffer];
    return buffer.isTemporary() && buffer.bytes == operand.bytes() && uses_.readers[place.buffer].size() == 1;
  }

  Schedule& schedule_;
  Uses uses_;
  /// The buffers that have become parts of buckets.
  std::map<int, Place> homes_;
  /// By the buffer that each writes.
  std::map<int, Task> widenings_;
};

/// Each goes as late as it can: before the first task that needs the result, or overwrites the input.
void addAwaits(Schedule& schedule) {
  std::vector<Task> tasks;
  std::vector<Task> pending;
  for (Task& task : schedule.tasks) {
    std::erase_if(pending, [&](const Task& await) {
      const bool due = std::ranges::count(task.inputs, await.outputs[0].buffer, &Place::buffer) > 0 ||
                       std::ranges::count(task.outputs, await.inputs[0].buffer, &Place::buffer) > 0;
      if (due) tasks.push_back(await);
      return due;
    });
    if (runsOnHost(task.call) && overlaps(task.call)) pending.emplace_back(task).call.op = &awaitOp;
    tasks.push_back(std::move(task));
  }
  std::ranges::move(pending, std::back_inserter(tasks));
  schedule.tasks = std::move(tasks);
}

}  // namespace

const Op awaitOp{.name = "await"};

bool runsOnHost(const Call& call) { return call.attrs.has("on_host"); }
bool overlaps(const Call& call) { return isCollective(call.op) && call.attrs.integer("overlaps") != 0; }

void packCollectives(Schedule& schedule) {
  if (std::ranges::none_of(schedule.tasks, [](const Task& task) { return isCollective(task.call.op); }))
    return;
  const Packing packing(schedule);
  addAwaits(schedule);
}

std::string signatureOf(const Schedule& schedule) {
  std::string text;
  for (const Task& task : schedule.tasks) {
    const Call& call = task.call;
    if (isCollective(call.op))
      text += fmt::format("{} {} {} {}\n", call.op->name, toString(call.attrs),
                          toString(call.inputs[0].type()), join(task.layers));
  }
  return text.empty() ? "" : fmt::format("a step of the plan {:x}", std::hash<std::string>()(text));
}

}  // namespace trestle
