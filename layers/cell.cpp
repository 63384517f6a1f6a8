#include "layers/cell.h"

#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Tensor asMatrix(const Tensor& weight) {
  return weight ? reshape(weight, weight.shape().slice(2, 4)) : weight;
}

}  // namespace

Cell::Weights Cell::weights(Pass& pass, int64_t features, const std::string& prefix) const {
  const int64_t width = gates_ * *unit;
  const auto matrix = [&](const char* own, int64_t rows) {
    return asMatrix(castForProduct(weight(pass, prefix + own, {1, 1, rows, width})));
  };
  const auto row = [&](const char* own) {
    return asMatrix(bias(pass, biasSpec(prefix + own, {1, 1, 1, width})));
  };
  return {matrix("weight_ih", features), matrix("weight_hh", *unit),
          row(*integrateBias_ ? "bias_h" : "bias_ih"), *integrateBias_ ? Tensor() : row("bias_hh")};
}

Tensor Cell::project(const Weights& w, const Tensor& x) { return plus(matmul(x, w.input), w.inputBias); }

Tensor Cell::affine(const Tensor& x, const Tensor& matrix, const Tensor& bias) {
  return plus(cast(matmul(x, matrix), x.dtype()), bias);
}

Tensor Cell::gate(const Tensor& all, int64_t first, int64_t count) const {
  return all ? slice(all, 1, first * *unit, (first + count) * *unit) : all;
}

Tensor Cell::squash(const Tensor& x) const { return activate(*stateActivation_, x); }
Tensor GatedCell::open(const Tensor& x) const { return activate(*gateActivation_, x); }

Tensors RnnStep::step(const Weights& w, const Tensor& projected, const Tensors& states) const {
  return {squash(projected + affine(states[0], w.hidden, w.hiddenBias))};
}

Tensors GruStep::step(const Weights& w, const Tensor& projected, const Tensors& states) const {
  const Tensor& h = states[0];
  const int64_t direct = *resetAfter_ ? 3 : 2;
  const Tensor fromState = affine(h, gate(w.hidden, 0, direct), gate(w.hiddenBias, 0, direct));
  const Tensor keep = open(gate(projected, 0) + gate(fromState, 0));
  const Tensor reset = open(gate(projected, 1) + gate(fromState, 1));
  const Tensor past =
      *resetAfter_ ? reset * gate(fromState, 2) : affine(reset * h, gate(w.hidden, 2), gate(w.hiddenBias, 2));
  const auto blend = [](Scalar keep, Scalar h, Scalar fresh) { return fresh + keep * (h - fresh); };
  return {map(blend, keep, h, squash(gate(projected, 2) + past))};
}

Tensors LstmStep::step(const Weights& w, const Tensor& projected, const Tensors& states) const {
  const Tensor gates = projected + affine(states[0], w.hidden, w.hiddenBias);
  const Tensor c = open(gate(gates, 1)) * states[1] + open(gate(gates, 0)) * squash(gate(gates, 2));
  return {open(gate(gates, 3)) * squash(c), c};
}

}  // namespace trestle
