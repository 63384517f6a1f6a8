#include "engine/steps.h"

#include <span>

#include "engine/planner/arena.h"
#include "engine/planner/chains.h"
#include "engine/planner/loops.h"
#include "graph/error.h"
#include "graph/lists.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"
#include "graph/ops/recurrence.h"

namespace trestle {
namespace {

/// The tasks of a loop. A buffer that counts as an input is an operand of the whole call; the others lie in
/// its workspace, and last for one step.
struct Steps {
  struct Binding {
    /// Among the call's inputs, then its outputs.
    size_t operand;
    /// In bytes, from one step to the next.
    int64_t stride;
  };

  Steps(const Call& call, Context& context, Schedule inner = {})
      : call(call), context(context), schedule(std::move(inner)) {}

  const Operand& operand(size_t number) const {
    return number < call.inputs.size() ? call.inputs[number] : call.outputs[number - call.inputs.size()];
  }

  Value bind(const Operand& seen, Binding binding) {
    schedule.buffers.push_back({.context = &context, .bytes = seen.bytes(), .isInput = true});
    const int buffer = static_cast<int>(schedule.buffers.size()) - 1;
    bindings[buffer] = binding;
    return {seen, {buffer}};
  }
  Value whole(size_t number) { return bind(operand(number), {number, 0}); }
  /// The step's part of an operand, which is broadcast if its first axis has size 1.
  Value slice(size_t number) {
    const Operand& all = operand(number);
    const int rank = all.shape.size();
    const int64_t stride = all.shape[0] == 1 ? 0 : byteSize(all.dtype, all.strides[0]);
    return bind(
        {all.dtype, all.shape.slice(1, rank), all.strides.slice(1, rank), alignmentAt(all.alignment, stride)},
        {number, stride});
  }

  /// Independent copies, as few launches.
  void copy(std::vector<Task>& tasks, const std::vector<std::pair<Value, Value>>& pairs) const {
    std::vector<Task> parts;
    for (const auto& [from, to] : pairs) {
      if (to.operand.bytes() > 0)
        parts.push_back({copyCall(from.operand, to.operand), &context, {from.place}, {to.place}});
    }
    addTogether(tasks, std::move(parts));
  }

  /// The call's first outputs hold the running states. This starts them from the inputs at `first`.
  std::vector<Value> startStates(size_t first) {
    count = call.attrs.integer("steps");
    reverse = call.attrs.integer("reverse") != 0;
    std::vector<Value> states;
    std::vector<std::pair<Value, Value>> copies;
    for (size_t i = 0; std::cmp_less(i, call.attrs.integer("states")); ++i)
      copies.emplace_back(whole(first + i), states.emplace_back(whole(call.inputs.size() + i)));
    copy(schedule.tasks, copies);
    once = schedule.tasks.size();
    return states;
  }

  const Call& call;
  Context& context;
  Schedule schedule;
  std::map<int, Binding> bindings;
  int64_t count = 1;
  bool reverse = false;
  /// So many tasks come before the first step.
  size_t once = 0;
  /// Whether some operands are called steady though they only last for a run.
  bool preparesEachRun = false;
};

class SteppedKernel final : public Kernel {
 public:
  SteppedKernel(Steps steps, Stream& stream)
      : count_(steps.count),
        reverse_(steps.reverse),
        once_(steps.once),
        preparesEachRun_(steps.preparesEachRun) {
    Schedule& schedule = steps.schedule;
    for (Task& task : schedule.tasks) stages_.push_back({createKernel(schedule, task, stream)});
    const ArenaLayout layout = packArenas(schedule);
    if (!layout.sizes.empty()) workspaceBytes = layout.sizes.begin()->second;
    const auto cursorOf = [&](Place place) -> Cursor {
      if (!schedule.buffers[place.buffer].isInput)
        return {SIZE_MAX, layout.offsets[place.buffer] + place.offset, 0};
      const Steps::Binding& binding = steps.bindings.at(place.buffer);
      return {binding.operand, place.offset, binding.stride};
    };
    for (size_t i = 0; i < stages_.size(); ++i) {
      Stage& stage = stages_[i];
      const Task& task = schedule.tasks[i];
      for (const Place& place : joined(task.inputs, task.outputs)) stage.cursors.push_back(cursorOf(place));
      stage.launch = {stage.kernel.get(), std::vector<void*>(task.call.inputs.size()),
                      std::vector<void*>(task.call.outputs.size())};
    }
  }

  void prepare(const Launch& launch) override {
    for (Stage& stage : stages_) {
      stage.launch.layers = launch.layers;
      stage.kernel->prepare(stage.at(launch, 0));
    }
  }

  void run(const Launch& launch) override {
    if (preparesEachRun_) prepare(launch);
    const std::span stages(stages_);
    for (Stage& stage : stages.first(once_)) stage.kernel->run(stage.at(launch, 0));
    for (int64_t i = 0; i < count_; ++i) {
      for (Stage& stage : stages.subspan(once_))
        stage.kernel->run(stage.at(launch, reverse_ ? count_ - 1 - i : i));
    }
  }

 private:
  struct Cursor {
    /// SIZE_MAX for the workspace.
    size_t operand;
    int64_t offset;
    int64_t stride;
  };

  struct Stage {
    const Launch& at(const Launch& whole, int64_t step) {
      const auto address = [&](const Cursor& cursor) {
        const size_t inputs = whole.inputs.size();
        void* base = whole.workspace;
        if (cursor.operand != SIZE_MAX)
          base =
              cursor.operand < inputs ? whole.inputs[cursor.operand] : whole.outputs[cursor.operand - inputs];
        return static_cast<std::byte*>(base) + cursor.offset + (step * cursor.stride);
      };
      auto cursor = cursors.begin();
      for (void*& input : launch.inputs) input = address(*cursor++);
      for (void*& output : launch.outputs) output = address(*cursor++);
      if (cursor != cursors.end()) launch.workspace = address(*cursor);
      return launch;
    }

    std::unique_ptr<Kernel> kernel;
    /// For the inputs, the outputs and any workspace.
    std::vector<Cursor> cursors;
    Launch launch;
  };

  int64_t count_;
  bool reverse_;
  size_t once_;
  bool preparesEachRun_;
  std::vector<Stage> stages_;
};

size_t firstConstant(const Call& call) {
  return call.attrs.integer("states") + call.attrs.integer("sequences");
}

Value columnsOf(Value value, int64_t first, int64_t count) {
  value.operand.shape[1] = std::min(count, value.operand.shape[1]);
  return value.advanced(first * value.operand.strides[1]);
}

/// The element-wise work for the outputs that are `wanted`, on the products and on the inputs' other parts.
Task cellOf(const Steps& steps, const std::vector<Value>& inputs, const std::vector<Value>& outputs,
            const std::function<bool(size_t output)>& wanted) {
  const Call& call = steps.call;
  const int64_t units = call.attrs.integer("units");
  ExprBuilder builder;
  Loads loads;
  Scalars arguments;
  for (const Block& block : blocksOf(call.inputs, units)) {
    const Value value = columnsOf(inputs[block.operand], block.column, units);
    arguments.push_back(loads.read(builder, value.operand, value.place));
  }
  const Expr& body = call.attrs.expr("body");
  const Scalars values = builder.splice(body, arguments);
  Task task{{}, &steps.context};
  Scalars results;
  auto result = body.results.begin();
  for (const Block& block : blocksOf(call.outputs, units)) {
    const int instruction = *result++;
    if (!wanted(block.operand)) continue;
    const Value value = columnsOf(outputs[block.operand], block.column, units);
    results.push_back(values[instruction]);
    task.call.outputs.push_back(value.operand);
    task.outputs.push_back(value.place);
  }
  loads.finish(builder, results, {task.call.outputs[0].shape, {}}, task);
  return task;
}

/// Tells a product about the slices that the step reads and writes.
void announce(Task& product, const std::vector<Value>& read, const std::vector<Value>& written) {
  const auto add = [&](const std::vector<Value>& slices) {
    for (const Value& slice : slices) {
      if (slice.operand.dtype != DType::f32) continue;
      product.call.inputs.push_back(slice.operand);
      product.inputs.push_back(slice.place);
    }
  };
  add(read);
  product.call.attrs = {{"read", std::ssize(product.inputs) - 2}};
  add(written);
}

Steps recurrenceSteps(const Call& call, Context& context) {
  Steps steps(call, context);
  const size_t stages = call.attrs.integer("stages");
  const std::vector<Value> states = steps.startStates(stages);
  std::vector<Value> inputs;
  for (size_t stage = 0; stage < stages; ++stage) {
    const Operand& matrix = call.inputs[stage];
    const Operand product = Operand::dense({matrix.dtype, {states[0].operand.shape[0], matrix.shape[1]}});
    inputs.push_back({product, {static_cast<int>(steps.schedule.buffers.size())}});
    steps.schedule.buffers.push_back({&context, product.bytes()});
  }
  inputs = joined(inputs, states);
  std::vector<Value> outputs = states;
  while (inputs.size() < call.inputs.size()) inputs.push_back(steps.slice(inputs.size()));
  while (outputs.size() < call.outputs.size())
    outputs.push_back(steps.slice(call.inputs.size() + outputs.size()));

  for (size_t stage = 0; stage < stages; ++stage) {
    Value matrix = steps.whole(stage);
    // A processor's kernel packs its weights, and should do so once and not at every step.
    steps.preparesEachRun = steps.preparesEachRun || (context.isHost() && !matrix.operand.steady);
    matrix.operand.steady = context.isHost();
    Task multiply{{&matmulOp, {}, {states[stage].operand, matrix.operand}, {inputs[stage].operand}},
                  &context,
                  {states[stage].place, matrix.place},
                  {inputs[stage].place}};
    if (stage == 0 && context.isHost() && matrix.operand.dtype == DType::f32)
      announce(multiply, part(inputs, stages + states.size()), part(outputs, states.size()));
    steps.schedule.tasks.push_back(std::move(multiply));
    // Until the last product, only the next one's left operand is worked out.
    steps.schedule.tasks.push_back(cellOf(steps, inputs, outputs, [&](size_t output) {
      return stage + 1 < stages ? output == stage + 1 : output == 0 || output >= stages;
    }));
  }
  return steps;
}

}  // namespace

void claimIteration(Call& call) {
  for (size_t i = firstConstant(call); i < call.inputs.size(); ++i)
    call.inputs[i].require(allAxes(call.inputs[i].shape.size()));
}

// The body is planned like any program, so it wants whole buffers. Each step copies its share in and out.
std::unique_ptr<Kernel> createIteration(const Call& call, Context& context, Stream& stream) {
  const Subgraph& body = call.attrs.subgraph("body");
  Steps steps(call, context, makeSchedules({body.inputs, body.outputs}).step);
  Schedule& schedule = steps.schedule;
  if (std::ranges::any_of(schedule.buffers, [&](const Buffer& buffer) { return buffer.context != &context; }))
    throw InputError("the body of a loop must stay on one engine");
  const std::vector<Task> work = std::exchange(schedule.tasks, {});
  const std::vector<Value> states = steps.startStates(0);

  std::vector<std::pair<Value, Value>> copies;
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    const int buffer = schedule.inputs[i];
    if (i >= firstConstant(call)) {
      steps.bindings[buffer] = {i, 0};
      continue;
    }
    schedule.buffers[buffer].isInput = false;
    copies.emplace_back(i < states.size() ? states[i] : steps.slice(i),
                        Value{Operand::dense(body.inputs[i].type()), {buffer}});
  }
  steps.copy(schedule.tasks, std::exchange(copies, {}));
  schedule.tasks.insert(schedule.tasks.end(), work.begin(), work.end());
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    copies.emplace_back(Value{Operand::dense(body.outputs[i].type()), {schedule.outputs[i]}},
                        i < states.size() ? states[i] : steps.slice(call.inputs.size() + i));
  }
  steps.copy(schedule.tasks, copies);
  auto kernel = std::make_unique<SteppedKernel>(std::move(steps), stream);
  kernel->name = call.op->name;
  return kernel;
}

std::unique_ptr<Kernel> createChain(const Call& call, int64_t samples, Context& context, Stream& stream) {
  Steps steps(call, context);
  Schedule& schedule = steps.schedule;
  std::map<int64_t, int> inner;
  size_t inputs = 0;
  size_t outputs = call.inputs.size();
  for (const Call& part : call.parts) {
    Task task{withSamples(part, samples), &context};
    for (size_t i = 0; i < part.inputs.size() + part.outputs.size(); ++i) {
      const bool reads = i < part.inputs.size();
      std::vector<Place>& places = reads ? task.inputs : task.outputs;
      const Link link = Link::of(part, i);
      if (link.buffer < 0) {
        places.push_back(steps.whole(reads ? inputs++ : outputs++).place);
        continue;
      }
      const auto [entry, isNew] = inner.try_emplace(link.buffer, static_cast<int>(schedule.buffers.size()));
      if (isNew) schedule.buffers.push_back({&context, link.pitch * samples});
      places.push_back({entry->second, link.offset});
    }
    schedule.tasks.push_back(std::move(task));
  }
  return std::make_unique<SteppedKernel>(std::move(steps), stream);
}

KernelRule steppedRecurrenceRule(Context& context) {
  const auto claim = [&context](Call& call) {
    for (Operand& matrix : std::span(call.inputs).first(call.attrs.integer("stages")))
      matrix.require(axisOrder(matrix.shape, matrix.strides));
    Steps steps = recurrenceSteps(call, context);
    return std::ranges::all_of(steps.schedule.tasks,
                               [&](Task& task) { return context.factory.claim(task.call); });
  };
  return {claim, [&context](const Call& call, Stream& stream) {
            return std::make_unique<SteppedKernel>(recurrenceSteps(call, context), stream);
          }};
}

}  // namespace trestle
