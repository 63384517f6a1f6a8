#include "graph/ops/iterate.h"

#include <map>
#include <set>

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/recurrence.h"

namespace trestle {
namespace {

Tensors placeholdersFor(const Tensors& tensors, int firstAxis) {
  Tensors all;
  for (const Tensor& x : tensors)
    all.push_back(placeholder({x.dtype(), x.shape().slice(firstAxis, x.rank())}));
  return all;
}

/// Takes out of the body all that is the same at every step. Each such tensor is appended to `operands`, and
/// a new input of the body stands for it.
void liftConstants(Subgraph& body, Tensors& operands) {
  std::set<const Node*> varying;
  for (const Tensor& input : body.inputs) varying.insert(&input.node());
  std::map<std::pair<uint64_t, int>, Tensor> standIns;
  const auto inside = [&](Tensors tensors) {
    for (Tensor& x : tensors) {
      if (varying.contains(&x.node())) continue;
      const auto [entry, isNew] = standIns.try_emplace(x.id(), placeholder(x.type()));
      if (isNew) {
        operands.push_back(x);
        body.inputs.push_back(entry->second);
      }
      x = entry->second;
    }
    return tensors;
  };
  body.outputs = inside(rewrite(body.outputs, [&](const Tensor& first, const Tensors& inputs) {
    if (std::ranges::none_of(inputs, [&](const Tensor& x) { return varying.contains(&x.node()); }))
      return first.siblings();
    const Node& node = first.node();
    Tensors outputs = makeNode(*node.op, inside(inputs), node.attrs, node.types);
    varying.insert(&outputs[0].node());
    return outputs;
  }));
}

/// Then it is left to the planner, the only one that knows those dtypes.
bool usesEncoded(const Subgraph& body) {
  return std::ranges::any_of(sortedNodes(body.outputs), isEncoded, &Tensor::dtype);
}

/// Runs the loop again to list the states that each step met. A loop in the other direction then carries the
/// gradients of the states and of the constants, and gives those of the sequences.
Tensors iterateGradient(const Backward& b) {
  const Subgraph& body = b.attrs.subgraph("body");
  const size_t states = b.attrs.integer("states");
  const size_t moving = states + b.attrs.integer("sequences");
  const int64_t steps = b.attrs.integer("steps");
  const bool reverse = b.attrs.integer("reverse") != 0;
  const Tensors sequences = part(b.inputs, states, moving);
  const Tensors constants = part(b.inputs, moving);

  const auto listStates = [&](const Tensors& state, const Tensors& slices) -> Iterated {
    return {part(replay(body, joined(joined(state, slices), constants)), 0, states), state};
  };
  Tensors given =
      joined(part(iterateAsWritten(part(b.inputs, 0, states), sequences, steps, listStates, reverse), states),
             sequences);
  for (size_t i = states; i < b.upstream.size(); ++i) {
    if (b.upstream[i]) given.push_back(b.upstream[i]);
  }

  // The inputs that get a gradient, in the order of the reverse loop's outputs.
  std::vector<size_t> order;
  Tensors carried;
  for (size_t i = 0; i < b.inputs.size(); ++i) {
    const Tensor& x = b.inputs[i];
    if (i < states ? !isFloat(x.dtype()) : i < moving || !b.wanted[i]) continue;
    order.push_back(i);
    const DType dtype = i < states ? x.dtype() : computeType(x.dtype());
    carried.push_back(i < states && b.upstream[i] ? b.upstream[i] : full({dtype, x.shape()}, 0));
  }
  for (size_t i = states; i < moving; ++i) {
    if (b.wanted[i]) order.push_back(i);
  }

  const auto stepBack = [&](const Tensors& totals, const Tensors& slices) -> Iterated {
    Tensors arguments = part(slices, 0, moving);
    for (const Tensor& constant : constants) arguments.push_back(copy(constant));
    const Tensors results = replay(body, arguments);
    Tensors outputs;
    Tensors seeds;
    auto total = totals.begin();
    auto upstream = slices.begin() + static_cast<ptrdiff_t>(moving);
    for (size_t i = 0; i < results.size(); ++i) {
      if (i < states ? !isFloat(results[i].dtype()) : !b.upstream[i]) continue;
      outputs.push_back(results[i]);
      seeds.push_back(i < states ? *total++ : *upstream++);
    }
    Tensors wrt;
    for (const size_t i : order) wrt.push_back(arguments[i]);
    Tensors terms = gradients(outputs, seeds, wrt);
    for (size_t k = total - totals.begin(); k < totals.size(); ++k) terms[k] = totals[k] + terms[k];
    return {part(terms, 0, totals.size()), part(terms, totals.size())};
  };
  const Tensors found = iterateAsWritten(carried, given, steps, stepBack, !reverse);
  Tensors result(b.inputs.size());
  for (size_t k = 0; k < order.size(); ++k) result[order[k]] = cast(found[k], b.inputs[order[k]].dtype());
  return result;
}

}  // namespace

const Op iterateOp{.name = "iterate", .gradient = iterateGradient};

Tensors iterateAsWritten(const Tensors& states, const Tensors& sequences, int64_t steps,
                         const IterationStep& step, bool reverse) {
  for (const Tensor& x : sequences) {
    if (x.rank() == 0 || x.size(0) != steps)
      throw InputError("iterate: {} is not a sequence of {} steps", toString(x.type()), steps);
  }
  std::optional<Beside> beside;
  if (!sequences.empty() && sequences[0].hasValues()) beside.emplace(sequences[0]);
  const Tensors state = placeholdersFor(states, 0);
  const Tensors slices = placeholdersFor(sequences, 1);
  const Iterated next = step(state, slices);
  if (!std::ranges::equal(next.states, states, {}, &Tensor::type, &Tensor::type))
    throw InputError("iterate: a step must give states of the types that it takes");

  std::vector<TensorType> types = typesOf(states);
  for (const Tensor& output : next.outputs) {
    TensorType& type = types.emplace_back(TensorType{output.dtype(), {steps}});
    for (const int64_t size : output.shape()) type.shape.push_back(size);
    type.bytes();  // Throws if the size would overflow.
  }
  if (types.empty()) throw InputError("iterate: a step must give a state or an output");
  Subgraph body{joined(state, slices), joined(next.states, next.outputs)};
  Tensors operands = joined(states, sequences);
  liftConstants(body, operands);
  if (std::ranges::any_of(joined(body.inputs, body.outputs), isPacked, &Tensor::dtype))
    throw InputError("iterate: cast packed tensors to a wider dtype outside the loop");
  return makeNode(iterateOp, operands,
                  {{"body", std::make_shared<const Subgraph>(std::move(body))},
                   {"states", std::ssize(states)},
                   {"sequences", std::ssize(sequences)},
                   {"steps", steps},
                   {"reverse", static_cast<int64_t>(reverse)}},
                  types);
}

Iterated iterate(const Tensors& states, const Tensors& sequences, const IterationStep& step, bool reverse) {
  if (sequences.empty() || sequences[0].rank() == 0)
    throw InputError("iterate: the first axis of a sequence must give the number of steps");
  Tensors outputs = iterateAsWritten(states, sequences, sequences[0].size(0), step, reverse);
  if (!outputs[0].hasValues() && !usesEncoded(outputs[0].node().attrs.subgraph("body"))) {
    if (Tensors direct = asRecurrence(outputs[0].node()); !direct.empty()) outputs = std::move(direct);
  }
  return {part(outputs, 0, states.size()), part(outputs, states.size())};
}

}  // namespace trestle
