// The loop of every recurrent layer: at each step one matrix product, then element-wise work.
//
// Each operand's last axis is made of blocks of `units` columns, such as the gates of an LSTM. For each row
// and unit, the body gets a value from every block of the product, the states and the sequences, and gives a
// value for every block of the next states and the outputs. The gradient is a recurrence in the other
// direction, so one kernel serves every cell, forward and backward.
#pragma once

#include "graph/op.h"
#include "graph/scalar.h"

namespace trestle {

/// Inputs: a matrix; `states` first states [rows, width], of which the first is multiplied by the matrix and
/// has its dtype; sequences [steps, rows, width], any of whose axes may be 1 and broadcast.
/// Outputs: the last states; stacked results [steps, rows, width].
/// Attributes: `body`, `units`, `steps`, `states`, `stages` (1), `reverse`, and `stack0`..., each a dtype and
/// a width.
extern const Op recurrenceOp;
/// The same with several products in a step, one after another. It starts with `stages` matrices of one
/// dtype, and each multiplies the state of its own number. After the first, that is the value which the body
/// gives in this very step, from the earlier products alone; the body does not read the old one.
extern const Op stagedRecurrenceOp;

inline bool isRecurrence(const Op* op) { return op == &recurrenceOp || op == &stagedRecurrenceOp; }

/// Where an input or result of the body lies. The blocks of a matrix stand for those of its product.
struct Block {
  size_t operand;
  int64_t column;
};

/// Takes TensorTypes, or anything else with a shape.
template <class Operands>
std::vector<Block> blocksOf(const Operands& operands, int64_t units) {
  std::vector<Block> blocks;
  for (size_t operand = 0; operand < operands.size(); ++operand) {
    for (int64_t column = 0; column < operands[operand].shape[-1]; column += units)
      blocks.push_back({operand, column});
  }
  return blocks;
}

/// Either op in the making.
struct Recurrence {
  struct Stack {
    DType dtype;
    int64_t width;
  };

  /// Records the body, from a value for each block of the inputs to one for each block of the outputs.
  /// Returns the last states and the stacks.
  Tensors apply(const std::function<Scalars(const Scalars&)>& body) const;

  Tensors matrices;
  Tensors states;
  Tensors sequences;
  std::vector<Stack> stacks;
  int64_t units;
  int64_t steps;
  bool reverse;
};

/// The outputs of an iterateOp as those of a recurrence; none if its body has another form.
Tensors asRecurrence(const Node& iteration);

}  // namespace trestle
