// Finds GELU in a scalar body. As one function it takes half the work of its formula's steps.
#pragma once

#include <optional>

#include "graph/expr.h"

namespace trestle::cpu {

/// `factor` times the GELU of instruction `argument`.
struct Gelu {
  int argument;
  float factor;
  /// The instruction that takes the error function.
  int erf;
};

/// If the instruction is a multiple of x * (1 + erf(x / sqrt(2))), in whatever order it multiplies.
std::optional<Gelu> geluAt(const Expr& body, int number);

}  // namespace trestle::cpu
