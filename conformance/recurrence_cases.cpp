// Loops over sequences: recurrences, which an engine may run as one kernel, and loops of other forms.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"

namespace trestle::conformance {
namespace {

Tensor wide(const Tensor& x) { return cast(x, computeType(x.dtype())); }
Tensor times(const Tensor& state, const Tensor& matrix) {
  return wide(matmul(cast(state, matrix.dtype()), matrix));
}
Tensor gate(const Tensor& all, int64_t units, int64_t number) {
  return slice(all, 1, number * units, (number + 1) * units);
}

/// Inputs: the sequence's share of the gates, the matrix, a bias, and a first state.
std::vector<Input> cellInputs(int64_t steps, int64_t rows, int64_t units, int64_t gates) {
  const double scale = 1.5 / std::sqrt(static_cast<double>(units));
  return {{{steps, rows, gates * units}},
          {{units, gates * units}, -scale, scale},
          {{1, gates * units}},
          {{rows, units}}};
}

Case lstm(int64_t steps, int64_t rows, int64_t units, bool reverse = false) {
  return {fmt::format("lstm_{}:{}:{}", steps, rows, units), cellInputs(steps, rows, units, 4),
          [=](const Tensors& x) -> Tensors {
            const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
              const Tensor all = times(states[0], x[1]) + slices[0] + x[2];
              const Tensor c = map([](Scalar i, Scalar f, Scalar g,
                                      Scalar c) { return sigmoid(f) * c + sigmoid(i) * tanh(g); },
                                   gate(all, units, 0), gate(all, units, 1), gate(all, units, 2), states[1]);
              const Tensor h =
                  map([](Scalar o, Scalar c) { return sigmoid(o) * tanh(c); }, gate(all, units, 3), c);
              return {{h, c}, {cast(h, x[0].dtype())}};
            };
            const Iterated result = iterate({wide(x[3]), wide(x[3]) * 0.5}, {x[0]}, step, reverse);
            return {result.outputs[0], result.states[1]};
          }};
}

/// With a gate for each step and row, and only the last state.
Case gru(int64_t steps, int64_t rows, int64_t units) {
  std::vector<Input> inputs = cellInputs(steps, rows, units, 3);
  inputs.push_back({{steps, rows, 1}, 0, 1});
  return {fmt::format("gru_{}:{}:{}", steps, rows, units), inputs, [=](const Tensors& x) {
            const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
              const Tensor past = times(states[0], x[1]) + x[2];
              const Tensor open = map(sigmoid, past + slices[0]);
              const auto blend = [](Scalar keep, Scalar h, Scalar fresh) {
                return keep * h + (1 - keep) * tanh(fresh);
              };
              return {{map(blend, gate(open, units, 0) * slices[1], states[0],
                           gate(slices[0], units, 2) + gate(open, units, 1) * gate(past, units, 2))}};
            };
            return iterate({wide(x[3])}, {x[0], x[4]}, step).states;
          }};
}

/// Two products in a step: the reset gate comes before the second.
Case gruResetBefore(int64_t steps, int64_t rows, int64_t units, bool reverse = false) {
  return {fmt::format("gru_reset_before_{}:{}:{}", steps, rows, units), cellInputs(steps, rows, units, 3),
          [=](const Tensors& x) -> Tensors {
            const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
              const Tensor given = slices[0] + x[2];
              const Tensor open = map(
                  sigmoid, times(states[0], slice(x[1], 1, 0, 2 * units)) + slice(given, 1, 0, 2 * units));
              const Tensor past = times(gate(open, units, 1) * states[0], gate(x[1], units, 2));
              const Tensor fresh = map(tanh, past + gate(given, units, 2));
              const Tensor h = fresh + gate(open, units, 0) * (states[0] - fresh);
              return {{h}, {cast(h, x[0].dtype())}};
            };
            const Iterated result = iterate({wide(x[3])}, {x[0]}, step, reverse);
            return {result.outputs[0], result.states[0]};
          }};
}

const bool added = addCases({
    lstm(1, 3, 5),
    lstm(6, 1, 1),
    lstm(7, 11, 40, true),
    lstm(3, 70, 64),
    lstm(4, 9, 256),
    gru(5, 3, 7),
    gru(2, 203, 24),
    gru(3, 17, 100),
    gru(2, 2, 500),
    gruResetBefore(1, 1, 1),
    gruResetBefore(5, 3, 7, true),
    gruResetBefore(4, 150, 40),
    gruResetBefore(3, 2, 300),
    {"rnn_three_stages", cellInputs(4, 5, 36, 2),
     [](const Tensors& x) -> Tensors {
       const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
         const Tensor first = map(tanh, times(states[0], x[1]) + slices[0]);
         const Tensor second = map(sin, times(first, transpose(x[1])) * 0.5);
         const Tensor third = times(second, x[1]) + x[2];
         return {{map(tanh, gate(third, 36, 0) * gate(first, 36, 1)) + second * 0.5}, {third}};
       };
       const Iterated result = iterate({wide(x[3])}, {x[0]}, step);
       return {result.outputs[0], result.states[0]};
     }},
    {"rnn_wide", cellInputs(2, 3, 600, 1),
     [](const Tensors& x) {
       const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
         const Tensor h = map(sin, matmul(states[0], x[1]) + slices[0] + x[2]);
         return {{h}, {h, concat({states[0], h}, 1)}};
       };
       return iterate({x[3]}, {x[0]}, step).outputs;
     }},
    {"iterate_two_products", cellInputs(5, 3, 6, 1),
     [](const Tensors& x) -> Tensors {
       const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
         const Tensor h = times(softmax(times(states[0], x[1]) + slices[0]), transpose(x[1])) + x[2];
         return {{h, states[0]}, {sum(h * states[1], {1}), x[2]}};
       };
       const Iterated result = iterate({wide(x[3]), wide(x[3])}, {x[0]}, step, true);
       return {result.states[1], result.outputs[0], result.outputs[1]};
     }},
    {"iterate_nested",
     {{{3, 4, 5}}, {{5}}},
     [](const Tensors& x) {
       const auto inner = [](const Tensors& states, const Tensors& slices) -> Iterated {
         return {{map(sin, states[0] + slices[0])}};
       };
       const auto outer = [&](const Tensors& states, const Tensors& slices) -> Iterated {
         const Tensors next = iterate(states, slices, inner).states;
         return {next, next};
       };
       return iterate({wide(x[1])}, {x[0]}, outer).outputs;
     }},
});

}  // namespace
}  // namespace trestle::conformance
