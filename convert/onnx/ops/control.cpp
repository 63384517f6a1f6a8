// Ops that hold graphs.
#include "convert/onnx/ops/ops.h"
#include "graph/lists.h"
#include "graph/ops/iterate.h"

namespace trestle::onnx {
namespace {

Tensors run(const Call& c, std::string_view name, const Tensors& inputs) {
  return c.importer.run(*c.attribute<std::shared_ptr<const Graph>>(name), inputs);
}

/// A graph that may not run, or that runs many times, cannot check ids or update weights.
Tensors runApart(const Call& c, std::string_view name, const Tensors& inputs) {
  Pass* pass = std::exchange(c.importer.pass, nullptr);
  Tensors outputs = run(c, name, inputs);
  c.importer.pass = pass;
  return outputs;
}

Tensors branch(const Call& c) {
  if (c.importer.isFixed(c[0])) return run(c, c.number(0) != 0 ? "then_branch" : "else_branch", {});
  Tensors outputs = runApart(c, "then_branch", {});
  const Tensors others = runApart(c, "else_branch", {});
  if (!std::ranges::equal(outputs, others, {}, &Tensor::shape, &Tensor::shape))
    return c.number(0) != 0 ? outputs : others;
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = where(reshape(c[0], {}), outputs[i], others[i]);
  return outputs;
}

/// Written out, a step after another.
Tensors loop(const Call& c) {
  constexpr int64_t mostSteps = 10'000;
  const int64_t steps = c.has(0) ? convert<int64_t>(c.number(0)) : INT64_MAX;
  const Tensor always = full({DType::boolean, {}}, 1);
  Tensors carried{c.has(1) ? c[1] : always};
  for (size_t i = 2; i < c.inputs.size(); ++i) carried.push_back(c[i]);
  const auto goesOn = [&] {
    if (carried[0].count() != 1) throw InputError("its condition is {}", toString(carried[0].type()));
    return !c.has(1) || c.importer.valuesOf(carried[0]).bytes()[0] != std::byte{0};
  };
  std::vector<Tensors> stacks;
  for (int64_t step = 0; step < steps && goesOn(); ++step) {
    if (step == mostSteps) throw InputError("it takes more than {} steps", mostSteps);
    const Tensors outputs = run(c, "body", joined({reshape(counting(1, step), {})}, carried));
    if (outputs.size() < carried.size()) throw InputError("its body gives too few outputs");
    for (size_t i = 0; i < carried.size(); ++i) carried[i] = c.importer.folded(outputs[i]);
    stacks.resize(outputs.size() - carried.size());
    for (size_t i = 0; i < stacks.size(); ++i) stacks[i].push_back(outputs[carried.size() + i]);
  }
  Tensors results = part(carried, 1);
  for (const Tensors& steps : stacks) results.push_back(stack(steps));
  return results;
}

Tensors scan(const Call& c) {
  if (c.importer.opset < 9) throw InputError("its form in opset 8 is not supported");
  const Tensors& inputs = c.all();
  const size_t count = checkRange("num_scan_inputs", c.integer("num_scan_inputs"), 1, std::ssize(inputs));
  const size_t states = inputs.size() - count;
  const List inputAxes = c.integers("scan_input_axes", List(count, 0));
  const List inputDirections = c.integers("scan_input_directions", List(count, 0));
  Tensors sequences;
  for (size_t i = 0; i < count; ++i) {
    const Tensor x =
        moveAxis(inputs[states + i], checkAxis("scan_input_axes", inputs[states + i], inputAxes[i]), 0);
    sequences.push_back(inputDirections[i] != 0 ? flip(x, 0) : x);
  }
  const Iterated result =
      iterate(part(inputs, 0, states), sequences, [&](const Tensors& old, const Tensors& slices) {
        const Tensors outputs = runApart(c, "body", joined(old, slices));
        if (outputs.size() < states) throw InputError("its body gives too few outputs");
        Tensors next = part(outputs, 0, states);
        for (size_t i = 0; i < states; ++i) next[i] = cast(next[i], old[i].dtype());
        return Iterated{next, part(outputs, states)};
      });
  const List axes = c.integers("scan_output_axes", List(result.outputs.size(), 0));
  const List directions = c.integers("scan_output_directions", List(result.outputs.size(), 0));
  Tensors outputs = result.states;
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    const Tensor& y = result.outputs[i];
    outputs.push_back(
        moveAxis(directions[i] != 0 ? flip(y, 0) : y, 0, checkAxis("scan_output_axes", y, axes[i])));
  }
  return outputs;
}

}  // namespace

Rules controlRules() { return {{"If", branch}, {"Loop", loop}, {"Scan", scan}}; }

}  // namespace trestle::onnx
