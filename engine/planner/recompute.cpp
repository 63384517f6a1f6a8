// After a batch norm and a ReLU, say, the backward pass reads x anyway, so it can work out the ReLU's mask
// again and need not load y. Then it need not store the masked gradient either.
#include "engine/planner/loops.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

constexpr size_t mostInstructions = 24;

bool isLoop(const Schedule& schedule, const Task& task) {
  const auto isTemporary = [&](Place place) { return schedule.buffers[place.buffer].isTemporary(); };
  return (task.call.op == &loopOp || Domain::of(schedule, task)) && task.call.attrs.has("body") &&
         std::ranges::all_of(task.outputs, isTemporary);
}

bool isCheap(const Instr& instr) {
  constexpr std::array cheap{Prim::input,    Prim::constant, Prim::cast,    Prim::add,  Prim::subtract,
                             Prim::multiply, Prim::maximum,  Prim::minimum, Prim::less, Prim::lessEqual,
                             Prim::equal,    Prim::select,   Prim::negate,  Prim::abs,  Prim::relu};
  return std::ranges::find(cheap, instr.prim) != cheap.end();
}

/// The bytes of the inputs that are too large to stay in a cache while the loop runs.
int64_t traffic(const Call& call) {
  int64_t bytes = 0;
  for (const Operand& input : call.inputs)
    bytes += input.shape.count() * 16 > domainOf(call).count() ? input.bytes() : 0;
  return bytes;
}

/// Records a new body for a loop, out of those of tasks with its domain.
class Rebuilder {
 public:
  /// The values of the task's outputs. Its input number `replaced`, if any, is not loaded but is `value`.
  Scalars splice(const Task& task, size_t replaced = SIZE_MAX, Scalar value = {}) {
    Scalars arguments;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      const Operand& operand = task.call.inputs[i];
      arguments.push_back(i == replaced ? value.to(operand.dtype)
                                        : loads_.read(builder_, operand, task.inputs[i]));
    }
    const Expr& body = task.call.attrs.expr("body");
    const Scalars values = builder_.splice(body, arguments);
    Scalars results;
    for (const int result : body.results) results.push_back(values[result]);
    return results;
  }

  /// `task` with these results, over the domain of `original`.
  Task finish(Task task, const Call& original, const Scalars& results) {
    loads_.finish(builder_, results,
                  {domainOf(original), original.op == &loopOp ? original.attrs.dims("axes") : Dims{}}, task);
    return task;
  }

 private:
  ExprBuilder builder_;
  Loads loads_;
};

/// The writer with only those of its outputs that `keeps` picks by their number.
template <class Keeps>
Task withOutputs(const Task& writer, const Keeps& keeps) {
  Rebuilder rebuilder;
  const Scalars all = rebuilder.splice(writer);
  Task task{{}, writer.context, {}, {}, writer.layers};
  Scalars results;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!keeps(i)) continue;
    results.push_back(all[i]);
    task.outputs.push_back(writer.outputs[i]);
    task.call.outputs.push_back(writer.call.outputs[i]);
  }
  return rebuilder.finish(task, writer.call, results);
}

class Recomputation {
 public:
  explicit Recomputation(Schedule& schedule) : schedule_(schedule), uses_(schedule) {}

  void run() {
    for (int task = 0; task < std::ssize(schedule_.tasks); ++task) {
      if (!isLoop(schedule_, schedule_.tasks[task])) continue;
      for (size_t input = 0; input < schedule_.tasks[task].inputs.size();)
        input = tryInput(task, input) ? 0 : input + 1;
    }
    std::erase_if(schedule_.tasks, [](const Task& task) { return task.outputs.empty(); });
  }

 private:
  /// Has the task compute an input itself, if that moves fewer bytes in all.
  bool tryInput(int task, size_t input) {
    const Task& reader = schedule_.tasks[task];
    const Operand& operand = reader.call.inputs[input];
    const int buffer = reader.inputs[input].buffer;
    if (!schedule_.buffers[buffer].isTemporary() || uses_.writers[buffer].size() != 1) return false;
    const int source = uses_.writers[buffer][0];
    const Task& writer = schedule_.tasks[source];
    if (!isLoop(schedule_, writer) || writer.context != reader.context ||
        operand.shape != domainOf(reader.call) || operand.shape != domainOf(writer.call)) {
      return false;
    }
    const auto isRead = [&](size_t i) {
      return sameElements(writer.call.outputs[i], writer.outputs[i], operand, reader.inputs[input]);
    };
    const Task recipe = withOutputs(writer, isRead);
    const Expr& body = recipe.call.attrs.expr("body");
    if (recipe.outputs.empty() || body.code.size() > mostInstructions ||
        !std::ranges::all_of(body.code, isCheap))
      return false;

    Rebuilder rebuilder;
    Task changed =
        rebuilder.finish(reader, reader.call, rebuilder.splice(reader, input, rebuilder.splice(recipe)[0]));
    const bool alone = uses_.readers[buffer].size() == 1;
    if (traffic(changed.call) >= traffic(reader.call) + (alone ? operand.bytes() : 0) || !isClaimed(changed))
      return false;
    if (alone) {
      Task rest = withOutputs(writer, [&](size_t i) { return !isRead(i); });
      if (!rest.outputs.empty() && !isClaimed(rest)) return false;
      replace(source, std::move(rest));
    }
    replace(task, std::move(changed));
    return true;
  }

  static bool isClaimed(Task& task) { return task.context->factory.claim(task.call); }

  void replace(int number, Task task) {
    for (const Place& place : schedule_.tasks[number].inputs) std::erase(uses_.readers[place.buffer], number);
    for (const Place& place : task.inputs) uses_.readers[place.buffer].push_back(number);
    schedule_.tasks[number] = std::move(task);
  }

  Schedule& schedule_;
  Uses uses_;
};

}  // namespace

void recompute(Schedule& schedule) { Recomputation(schedule).run(); }

}  // namespace trestle
