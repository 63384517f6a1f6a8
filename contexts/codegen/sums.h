// Builds the nest of an op each of whose results combines a few elements of its operands.
#pragma once

#include "contexts/codegen/nest.h"
#include "graph/scalar.h"

namespace trestle::codegen {

/// The nest's axes are the reduced ones, followed by those of the call's first output.
/// While this object lives, arithmetic on Scalars records the nest's body.
class Sums {
 public:
  Sums(const Call& call, const Dims& reducedSizes);

  /// The nest's axis for this one of the output.
  int kept(int axis) const { return reducedAxes_ + axis; }
  /// Weights that are 0 but for these pairs of axis and weight.
  Dims weights(std::initializer_list<std::pair<int, int64_t>> terms) const;
  /// The strides of an operand that broadcasts to the output.
  Dims broadcast(const Operand& operand) const;
  /// Reads one of the routine's addresses: an input of the call, or past those an output.
  Scalar read(int argument, const Dims& strides, std::vector<Lookup> lookups = {});
  Scalar reduce(Prim combine, Scalar value) { return builder_.reduce(combine, value); }
  /// Takes a value for each output, applies the epilogue, and puts the kept axes in the order of the
  /// memory of `leader`, which has the output's shape.
  Nest finish(Scalars results, const Operand& leader);

 private:
  const Call& call_;
  int reducedAxes_;
  Nest nest_;
  ExprBuilder builder_;
};

}  // namespace trestle::codegen
