#include "engine/planner/loops.h"

#include "engine/loop.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

/// Whether it reduces its last axis and not all the others.
bool hasRows(const Domain& domain) {
  return domain.axes.contains(domain.shape.size() - 1) &&
         reducedCount(domain.shape, domain.axes) < domain.shape.count();
}

}  // namespace

Uses::Uses(const Schedule& schedule) : writers(schedule.buffers.size()), readers(schedule.buffers.size()) {
  const auto count = static_cast<int>(schedule.tasks.size());
  for (int task = 0; task < count; ++task) {
    for (const Place& place : schedule.tasks[task].inputs) readers[place.buffer].push_back(task);
    for (const Place& place : schedule.tasks[task].outputs) writers[place.buffer].push_back(task);
  }
  for (const int buffer : schedule.outputs) readers[buffer].push_back(count);
}

std::optional<Domain> Domain::of(const Schedule& schedule, const Task& task) {
  const Call& call = task.call;
  if (call.op == &reduceOp) return Domain{call.inputs[0].shape, call.attrs.dims("axes")};
  if (call.op != &mapOp || call.outputs[0].bytes() != schedule.buffers[task.outputs[0].buffer].bytes)
    return std::nullopt;
  return Domain{call.outputs[0].shape, {}};
}

std::optional<Domain> Domain::joinedWith(const Domain& other) const {
  const auto isMap = [](const Domain& domain) { return domain.axes.empty() && !domain.tallied; };
  if (isMap(other)) {
    Dims kept = shape;
    for (const int64_t axis : axes) kept[axis] = 1;
    return other.shape == shape || other.shape == kept ? std::optional(*this) : std::nullopt;
  }
  if (isMap(*this)) return other.joinedWith(*this);
  if (other.shape != shape) return std::nullopt;
  if (other.axes == axes) return Domain{shape, axes, tallied || other.tallied};
  if (hasRows(*this)) return hasRows(other) ? std::nullopt : std::optional(Domain{shape, axes, true});
  return Domain{shape, hasRows(other) ? other.axes : Dims{}, true};
}

const Dims& domainOf(const Call& call) {
  if (call.attrs.has("domain")) return call.attrs.dims("domain");
  return (call.op == &reduceOp ? call.inputs : call.outputs)[0].shape;
}

bool sameElements(const Operand& a, Place atA, const Operand& b, Place atB) {
  return atA == atB && a.dtype == b.dtype && a.shape == b.shape && sameLayout(a.shape, a.strides, b.strides);
}

Scalar Loads::read(ExprBuilder& builder, const Operand& operand, Place place) {
  const auto isSame = [&](const auto& entry) {
    return sameElements(operand, place, entry.first, entry.second);
  };
  const auto number = std::ranges::find_if(loaded_, isSame) - loaded_.begin();
  if (number == std::ssize(loaded_)) loaded_.emplace_back(operand, place);
  return builder.input(static_cast<int>(number), operand.dtype);
}

void Loads::finish(ExprBuilder& builder, const Scalars& results, const Domain& domain, Task& task) const {
  auto [body, used] = builder.finish(results);
  task.call.op = domain.tallied ? &talliedLoopOp : &loopOp;
  task.call.attrs = {{"body", std::make_shared<const Expr>(std::move(body))},
                     {"domain", domain.shape},
                     {"axes", domain.axes}};
  task.call.inputs.clear();
  task.inputs.clear();
  for (const int number : used) {
    task.call.inputs.push_back(loaded_[number].first);
    task.inputs.push_back(loaded_[number].second);
  }
}

std::optional<Task> joinTasks(const Schedule& schedule, const Uses& uses, const std::vector<int>& members,
                              const Domain& domain) {
  if (members.size() == 1) return schedule.tasks[members[0]];
  Context& context = *schedule.tasks[members[0]].context;
  if (domain.tallied && !context.factory.has(talliedLoopOp)) return std::nullopt;
  const auto isTally = [&](const Call& call) {
    return call.op == &reduceOp && call.attrs.dims("axes") != domain.axes;
  };
  ExprBuilder builder;
  Loads loads;
  std::map<int, std::pair<const Task*, Scalar>> computed;  // By buffer.
  const auto read = [&](const Operand& operand, Place place) -> std::optional<Scalar> {
    if (const auto found = computed.find(place.buffer); found != computed.end()) {
      const auto& [writer, value] = found->second;
      if (isTally(writer->call) || !sameElements(operand, place, writer->call.outputs[0], writer->outputs[0]))
        return std::nullopt;
      return value.to(operand.dtype);  // Rounded as if it had been stored: fusing never changes a value.
    }
    return loads.read(builder, operand, place);
  };

  Task joined{{&loopOp}, &context};
  std::map<size_t, Prim> tallies;  // By output.
  Scalars results;
  for (const int member : members) {
    const Task& task = schedule.tasks[member];
    const Call& call = task.call;
    Scalars arguments;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const std::optional<Scalar> argument = read(call.inputs[i], task.inputs[i]);
      if (!argument) return std::nullopt;
      arguments.push_back(*argument);
    }
    Scalar value;
    if (call.op != &reduceOp) {
      value = builder.resultOf(call.attrs.expr("body"), arguments);
    } else if (const auto combine = static_cast<Prim>(call.attrs.integer("combine")); isTally(call)) {
      value = arguments[0];
      tallies.emplace(results.size(), combine);
    } else {
      value = builder.reduce(combine, arguments[0]);
    }
    const int buffer = task.outputs[0].buffer;
    const bool temporary = schedule.buffers[buffer].isTemporary();
    if (temporary) computed.emplace(buffer, std::pair(&task, value));
    const auto isMember = [&](int reader) { return std::ranges::binary_search(members, reader); };
    if (!temporary || isTally(call) || !std::ranges::all_of(uses.readers[buffer], isMember)) {
      results.push_back(value);
      joined.call.outputs.push_back(call.outputs[0]);
      joined.outputs.push_back(task.outputs[0]);
    }
    addLayers(joined.layers, task.layers);
  }
  if (results.empty()) return std::nullopt;  // Only ops with empty results read them.

  loads.finish(builder, results, domain, joined);
  for (const auto& [output, combine] : tallies)
    joined.call.attrs = withTally(joined.call.attrs, output, combine);
  if (!context.factory.claim(joined.call)) return std::nullopt;
  return joined;
}

}  // namespace trestle
