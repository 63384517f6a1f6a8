// RNN, GRU and LSTM. Their steps have the form that `iterate` turns into a recurrence.
#include "convert/onnx/ops/ops.h"
#include "formats/description.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"

namespace trestle::onnx {
namespace {

enum Input : uint8_t {
  sequence,
  inputWeights,
  stateWeights,
  biases,
  lengths,
  firstState,
  firstCell,
  peepholes
};

using Function = std::function<Tensor(const Tensor&)>;

/// Those of every direction, one after another.
std::vector<Function> functionsOf(const Call& c, std::vector<std::string> names, int64_t directions) {
  const size_t each = names.size();
  if (c.has("activations")) names = c.attribute<std::vector<std::string>>("activations");
  if (names.size() != each && names.size() != each * directions && c.operation.type != "RNN")
    throw InputError("it has {} activations, and needs {}", names.size(), each * directions);
  if (names.empty()) throw InputError("it has no activations");
  // Each function takes from these lists the parameters that it has.
  std::array parameters{c.reals(Rule::none, "activation_alpha"), c.reals(Rule::none, "activation_beta")};
  const auto next = [&](size_t list, std::optional<double> fallback) {
    if (!fallback || parameters[list].empty()) return fallback.value_or(0);
    const double value = parameters[list].front();
    parameters[list].erase(parameters[list].begin());
    return value;
  };
  const double limit = c.real("clip", HUGE_VAL);
  std::vector<Function> functions;
  for (size_t i = 0; i < each * directions; ++i) {
    const std::string& name = names[i % names.size()];
    const auto found =
        std::ranges::find(activations(), toLower(name), [](const Activation& f) { return toLower(f.type); });
    if (found == activations().end()) throw InputError("the activation {} is not supported", name);
    // An LSTM's last function reads the cell, which is not clipped.
    const bool clips = limit < HUGE_VAL && i % each != 2;
    functions.emplace_back([=, formula = found->formula, alpha = next(0, found->alpha),
                            beta = next(1, found->beta)](const Tensor& x) {
      return map([&](Scalar value) { return formula(value, alpha, beta); },
                 clips ? clip(x, -limit, limit) : x);
    });
  }
  return functions;
}

/// One direction's weights, with the gates along their last axis.
struct Cell {
  Tensor gate(const Tensor& all, int64_t first, int64_t count = 1) const {
    return slice(all, -1, first * units, (first + count) * units);
  }
  Tensor fromState(const Tensor& h, int64_t first, int64_t count) const {
    return cast(matmul(h, gate(matrix, first, count)), h.dtype());
  }

  const Call& call;
  int64_t units;
  Tensor matrix;
  /// Only where it cannot be added to the input's product beforehand.
  Tensor stateBias;
  Tensor peepholes;
  std::span<const Function> f;
};

Tensors rnnStep(const Cell& cell, const Tensor& x, const Tensors& states) {
  return {cell.f[0](x + cell.fromState(states[0], 0, 1))};
}

/// The gates are update, reset and candidate.
Tensors gruStep(const Cell& cell, const Tensor& x, const Tensors& states) {
  const Tensor& h = states[0];
  const bool resetsAfter = cell.call.flag("linear_before_reset");
  Tensor past = cell.fromState(h, 0, resetsAfter ? 3 : 2);
  if (cell.stateBias) past = past + cell.stateBias;
  const Tensor keep = cell.f[0](cell.gate(x, 0) + cell.gate(past, 0));
  const Tensor reset = cell.f[0](cell.gate(x, 1) + cell.gate(past, 1));
  const Tensor fresh = cell.f[1](
      cell.gate(x, 2) + (resetsAfter ? reset * cell.gate(past, 2) : cell.fromState(reset * h, 2, 1)));
  return {fresh + keep * (h - fresh)};
}

/// The gates are input, output, forget and candidate.
Tensors lstmStep(const Cell& cell, const Tensor& x, const Tensors& states) {
  const Tensor gates = x + cell.fromState(states[0], 0, 4);
  const auto open = [&](int64_t gate, const Tensor& c) {
    const Tensor sum = cell.gate(gates, gate);
    return cell.f[0](cell.peepholes ? sum + cell.gate(cell.peepholes, gate) * c : sum);
  };
  const Tensor input = open(0, states[1]);
  const Tensor forget = cell.call.flag("input_forget") ? 1 - input : open(2, states[1]);
  const Tensor c = forget * states[1] + input * cell.f[1](cell.gate(gates, 3));
  return {open(1, c) * cell.f[2](c), c};
}

struct Kind {
  Tensors (*step)(const Cell& cell, const Tensor& x, const Tensors& states);
  int64_t gates;
  size_t states;
  std::vector<std::string> activations;
};

/// Gives [steps, batch, units], then the last states.
Tensors runDirection(const Call& c, const Kind& kind, int64_t direction, bool reverse,
                     std::span<const Function> f) {
  const bool batchFirst = c.flag("layout");
  const Tensor x = batchFirst ? transpose(c[sequence], 0, 1) : c[sequence];
  const auto own = [&](size_t input, int axis = 0) {
    return squeeze(slice(c[input], axis, direction, direction + 1), axis);
  };
  Cell cell{c,
            c[stateWeights].size(2),
            transpose(own(stateWeights)),
            {},
            c.has(peepholes) ? own(peepholes) : Tensor(),
            f};
  const int64_t width = kind.gates * cell.units;
  if (x.rank() != 3 || cell.matrix.shape() != Dims{cell.units, width} ||
      own(inputWeights).shape() != Dims{width, x.size(2)}) {
    throw InputError("the weights {} and {} do not fit {}", toString(c[inputWeights].shape()),
                     toString(c[stateWeights].shape()), toString(x.shape()));
  }
  const TensorType type{promote(x.dtype(), c[stateWeights].dtype()), {x.size(1), cell.units}};
  Tensor projected = cast(matmul(x, transpose(own(inputWeights))), type.dtype);
  if (c.has(biases)) {
    const Tensor both = cast(reshape(own(biases), {2, width}), type.dtype);
    if (c.flag("linear_before_reset")) cell.stateBias = slice(both, 0, 1, 2);
    projected =
        projected + (cell.stateBias ? slice(both, 0, 0, 1) : slice(both, 0, 0, 1) + slice(both, 0, 1, 2));
  }
  Tensors states;
  for (size_t input = firstState; states.size() < kind.states; ++input)
    states.push_back(c.has(input) ? cast(expand(own(input, batchFirst ? 1 : 0), type.shape), type.dtype)
                                  : full(type, 0));

  Tensors sequences{projected};
  if (c.has(lengths)) {
    const auto isInside = [](Scalar length) { return indexAlong(-3) < length; };
    sequences.push_back(
        mapAs({type.dtype, {x.size(0), x.size(1), 1}}, isInside, reshape(c[lengths], {x.size(1), 1})));
  }
  const auto step = [&](const Tensors& old, const Tensors& slices) -> Iterated {
    Tensors next = kind.step(cell, slices[0], old);
    if (slices.size() == 1) return {next, {next[0]}};
    const Tensor output = where(slices[1], next[0], 0);
    for (size_t i = 0; i < next.size(); ++i) next[i] = where(slices[1], next[i], old[i]);
    return {next, {output}};
  };
  Iterated result = iterate(states, sequences, step, reverse);
  result.states.insert(result.states.begin(), result.outputs[0]);
  return result.states;
}

Tensors recurrent(const Call& c, const Kind& kind) {
  const std::string direction = c.choice("direction", {"forward", "reverse", "bidirectional"});
  const int64_t directions = direction == "bidirectional" ? 2 : 1;
  const std::vector<Function> functions = functionsOf(c, kind.activations, directions);
  const size_t each = kind.activations.size();
  std::vector<Tensors> parts(1 + kind.states);
  for (int64_t i = 0; i < directions; ++i) {
    const Tensors results = runDirection(c, kind, i, i == 1 || direction == "reverse",
                                         std::span(functions).subspan(i * each, each));
    for (size_t output = 0; output < parts.size(); ++output) parts[output].push_back(results[output]);
  }
  Tensors outputs;
  for (const Tensors& part : parts) {
    const Tensor y = directions == 1 ? unsqueeze(part[0], -3) : stack(part, -3);
    outputs.push_back(c.flag("layout") ? moveAxis(y, -2, 0) : y);
  }
  return outputs;
}

}  // namespace

Rules recurrentRules() {
  return {
      {"GRU", [](const Call& c) { return recurrent(c, {gruStep, 3, 1, {"Sigmoid", "Tanh"}}); }},
      {"LSTM", [](const Call& c) { return recurrent(c, {lstmStep, 4, 2, {"Sigmoid", "Tanh", "Tanh"}}); }},
      {"RNN", [](const Call& c) { return recurrent(c, {rnnStep, 1, 1, {"Tanh"}}); }},
  };
}

}  // namespace trestle::onnx
