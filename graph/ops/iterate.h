// A loop over the first axis of some tensors. Its body is traced once, so a plan does not grow with its
// length.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Run by the executor, on any engine. Inputs: `states` first states, `sequences` tensors [steps, ...], and
/// constants. Outputs: the last states, then stacked results. `body` does the same for one step, and
/// `reverse` starts from the end.
extern const Op iterateOp;

struct Iterated {
  Tensors states;
  Tensors outputs;
};
/// From the states and a slice of each sequence, the next states and the step's outputs. It may use any other
/// tensor too.
using IterationStep = std::function<Iterated(const Tensors& states, const Tensors& slices)>;

/// Gives the last states, and each output stacked along a new first axis in the order of the sequences.
/// A step of element-wise work and products with constant matrices, first of a state, becomes a recurrence.
Iterated iterate(const Tensors& states, const Tensors& sequences, const IterationStep& step,
                 bool reverse = false);
/// The same, always as an iterateOp. Returns the op's outputs.
Tensors iterateAsWritten(const Tensors& states, const Tensors& sequences, int64_t steps,
                         const IterationStep& step, bool reverse);

}  // namespace trestle
