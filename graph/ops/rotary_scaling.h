// Rotary embedding over a longer context than a model was first trained on, as in Llama 3.
#pragma once

#include "graph/ops/attention.h"

namespace trestle {

/// Pairs that make fewer than `fewTurns` over `context` places turn `factor` times slower. Those that make
/// more than `manyTurns` keep their pace, and the pace of those between is interpolated.
struct RotaryScaling {
  double factor = 1;
  double fewTurns = 1;
  double manyTurns = 4;
  double context = 1;
};

Tensor rotate(const Tensor& x, int axis, Pairing pairing, double base, const Tensor& places,
              std::optional<double> normEpsilon, const RotaryScaling& scaling);

}  // namespace trestle
