#include "engine/planner/loops.h"

#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle {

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
  if (axes.empty() && !other.axes.empty()) return other.joinedWith(*this);
  Dims kept = shape;
  for (const int64_t axis : axes) kept[axis] = 1;
  const bool fits = other.axes.empty() ? other.shape == shape || other.shape == kept
                                       : other.shape == shape && other.axes == axes;
  return fits ? std::optional(*this) : std::nullopt;
}

bool sameElements(const Operand& a, Place atA, const Operand& b, Place atB) {
  return atA == atB && a.shape == b.shape && sameLayout(a.shape, a.strides, b.strides);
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
  task.call.op = &loopOp;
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
  ExprBuilder builder;
  Loads loads;
  std::map<int, std::pair<const Task*, Scalar>> computed;  // By buffer.
  const auto read = [&](const Operand& operand, Place place) -> std::optional<Scalar> {
    if (const auto found = computed.find(place.buffer); found != computed.end()) {
      const auto& [writer, value] = found->second;
      if (!sameElements(operand, place, writer->call.outputs[0], writer->outputs[0])) return std::nullopt;
      return value.to(operand.dtype);  // Rounded as if it had been stored: fusing never changes a value.
    }
    return loads.read(builder, operand, place);
  };

  Task joined{{&loopOp}, schedule.tasks[members[0]].context};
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
    const Scalar value =
        call.op == &reduceOp
            ? builder.reduce(static_cast<Prim>(call.attrs.integer("combine")), arguments[0])
            : builder.splice(call.attrs.expr("body"), arguments)[call.attrs.expr("body").results[0]];
    const int buffer = task.outputs[0].buffer;
    const bool temporary = schedule.buffers[buffer].isTemporary();
    if (temporary) computed.emplace(buffer, std::pair(&task, value));
    const auto isMember = [&](int reader) { return std::ranges::binary_search(members, reader); };
    if (!temporary || !std::ranges::all_of(uses.readers[buffer], isMember)) {
      results.push_back(value);
      joined.call.outputs.push_back(call.outputs[0]);
      joined.outputs.push_back(task.outputs[0]);
    }
    addLayers(joined.layers, task.layers);
  }

  loads.finish(builder, results, domain, joined);
  if (!joined.context->factory.claim(joined.call)) return std::nullopt;
  return joined;
}

}  // namespace trestle
