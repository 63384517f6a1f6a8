#include "engine/planner/schedule.h"

#include <numeric>
#include <set>

#include "engine/planner/bundles.h"
#include "engine/planner/chains.h"
#include "engine/planner/collectives.h"
#include "engine/planner/copies.h"
#include "engine/planner/integers.h"
#include "engine/planner/legalize.h"
#include "engine/planner/product_loops.h"
#include "engine/planner/rewrites.h"
#include "engine/planner/stretches.h"
#include "engine/steps.h"
#include "engine/stored.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/iterate.h"

namespace trestle {
namespace {

void checkUpdates(const Program& program) {
  std::set<const Variable*> seen;
  for (const auto& [variable, value] : program.updates) {
    if (value.type() != variable->type) {
      throw InputError("{} is {} and cannot be set to {}", variable->name, toString(variable->type),
                       toString(value.type()));
    }
    if (!seen.insert(variable.get()).second)
      throw InputError("{} is updated twice in one step", variable->name);
  }
}

/// An encoded operand as the kernels that made it see it.
Operand asBytes(Operand operand) {
  if (isPacked(operand.dtype)) return {DType::u8, {operand.bytes(), 1}, {1, 1}, operand.alignment};
  if (isEncoded(operand.dtype)) operand.dtype = DType::u8;
  return operand;
}

template <class T>
void append(std::vector<T>& to, const std::vector<T>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

/// A step starts with a few small maps, such as the learning rate and a cast of the batch. Where launches
/// overlap they would be branches, and waiting for another branch takes longer than such a map does.
void joinOpeningMaps(Schedule& schedule) {
  std::vector<Task>& tasks = schedule.tasks;
  constexpr int64_t small = int64_t{1} << 20;
  const auto joins = [&](const Task& task) {
    const Call& call = task.call;
    return task.context == tasks[0].context && task.context->isConcurrent() &&
           (call.op == &mapOp || (call.op == &loopOp && call.attrs.dims("axes").empty())) &&
           bytesMoved(call) <= small && !isUpdate(schedule, task) &&
           std::ranges::none_of(task.inputs,
                                [&](Place x) { return schedule.buffers[x.buffer].isTemporary(); });
  };
  const auto rest = std::ranges::find_if_not(tasks, joins);
  std::vector<Task> all;
  addTogether(all, {tasks.begin(), rest});
  std::move(rest, tasks.end(), std::back_inserter(all));
  tasks = std::move(all);
}

}  // namespace

const Op transferOp{.name = "transfer"};

int64_t alignmentAt(int64_t alignment, int64_t bytes) { return std::gcd(alignment, bytes); }

Value Value::advanced(int64_t elements) const {
  Value moved = *this;
  moved.place.offset += byteSize(operand.dtype, elements);
  moved.operand.alignment = alignmentAt(operand.alignment, moved.place.offset);
  return moved;
}

Schedules makeSchedules(const Program& program) {
  checkUpdates(program);
  const SiteScope recording(Site{});
  const Program stored = useIntegers(storeNarrowed(readStored(freezeValues(program))));
  const Program expanded = legalize(expandDeclined(pruneOutputs(stored)));
  const Program simple = simplify(foldScales(splitSparseUpdates(expanded)));
  const Hoisted hoisted = program.borrowed ? Hoisted{simple} : hoistVariableWork(simple);
  // The step goes first: its kernels should pick the layouts of the variables that both use.
  Schedules schedules{lower(attachEpilogues(hoisted.step)), lower(hoisted.prologue)};
  foldCopies(schedules.step);
  foldConcats(schedules.step);
  fuse(schedules.step);
  recompute(schedules.step);
  joinProductLoops(schedules.step, true);
  if (!program.borrowed) joinBundles(schedules.step);
  placeUpdates(schedules.step);
  if (!program.borrowed) gatherAssignments(schedules.step);
  if (!program.inputs.empty() && program.inputs[0].rank() > 0)
    joinStretches(schedules.step, program.inputs[0].size(0));
  shrink(schedules.step, program.savesMemory);
  joinProductLoops(schedules.step, false);
  joinChains(schedules.step);
  joinOpeningMaps(schedules.step);
  packCollectives(schedules.step);
  reuseInputs(schedules.step);

  fuse(schedules.prologue);
  placeUpdates(schedules.prologue);
  return schedules;
}

std::unique_ptr<Kernel> createKernel(Schedule& schedule, Task& task, Stream& stream) {
  std::unique_ptr<Kernel> kernel = task.call.op == &iterateOp
                                       ? createIteration(task.call, *task.context, stream)
                                       : task.context->factory.create(task.call, stream);
  if (kernel->workspaceBytes > 0) {
    task.outputs.push_back({static_cast<int>(schedule.buffers.size())});
    schedule.buffers.push_back({task.context, kernel->workspaceBytes});
  }
  return kernel;
}

void addTogether(std::vector<Task>& tasks, std::vector<Task> parts) {
  if (parts.size() > 1) {
    Task whole{{&togetherOp}, parts[0].context};
    for (const Task& part : parts) {
      whole.call.parts.push_back(part.call);
      append(whole.call.inputs, part.call.inputs);
      append(whole.call.outputs, part.call.outputs);
      append(whole.inputs, part.inputs);
      append(whole.outputs, part.outputs);
      addLayers(whole.layers, part.layers);
    }
    if (!whole.context->factory.claim(whole.call)) {
      // A device may limit how many operands a kernel has.
      const auto middle = parts.begin() + (std::ssize(parts) / 2);
      addTogether(tasks, {parts.begin(), middle});
      addTogether(tasks, {middle, parts.end()});
      return;
    }
    parts = {std::move(whole)};
  }
  std::ranges::move(parts, std::back_inserter(tasks));
}

void addLayers(std::vector<std::string>& layers, const std::vector<std::string>& more) {
  for (const std::string& layer : more) {
    if (!layer.empty() && std::ranges::find(layers, layer) == layers.end()) layers.push_back(layer);
  }
}

Call copyCall(const Operand& from, const Operand& to) {
  return {&mapOp, copyAttrs(asBytes(from).dtype), {asBytes(from)}, {asBytes(to)}};
}

}  // namespace trestle
