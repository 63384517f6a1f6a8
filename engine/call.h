// What the planner asks a context for: an op, or a group of ops, on concrete operands.
#pragma once

#include <vector>

#include "graph/expr.h"
#include "graph/op.h"

namespace trestle {

/// Contexts allocate, and the planner packs, to this many bytes.
constexpr int64_t bufferAlignment = 256;

/// A tensor as a kernel sees it. It is never empty.
struct Operand {
  DType dtype = DType::f32;
  Dims shape;
  /// In elements. The stride of an axis of size 1 can be anything.
  Dims strides;
  /// The address is a multiple of this many bytes. A slice may have less than a whole buffer's.
  int64_t alignment = bufferAlignment;
  /// A variable that this plan does not change; see Kernel::prepare.
  bool steady = false;

  static Operand dense(const TensorType& type) { return {type.dtype, type.shape, denseStrides(type.shape)}; }
  /// Whether the elements lie without gaps, with the axes in this order, outermost first.
  bool isDense(const Dims& order) const { return sameLayout(shape, strides, denseStrides(shape, order)); }
  bool isDense() const { return isDense(axisOrder(shape, strides)); }
  /// For KernelRule::claim: asks for a gapless layout in this order, at a whole buffer's alignment.
  void require(const Dims& order) {
    strides = denseStrides(shape, order);
    alignment = bufferAlignment;
  }
  TensorType type() const { return {dtype, shape}; }
  int64_t bytes() const { return byteSize(dtype, shape.count()); }
};

struct Call {
  const Op* op = nullptr;
  Attrs attrs;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  /// Only for togetherOp.
  std::vector<Call> parts;

  /// Element-wise work to apply to the op's result before storing it; only offered to rules that ask.
  /// The Expr's input 0 is the result. Its other inputs are the last of `inputs`, in order, and broadcast.
  const Expr* epilogue() const { return attrs.has("epilogue") ? &attrs.expr("epilogue") : nullptr; }
};

/// A group of maps and reductions over one domain; engine/loop.h reads it.
extern const Op loopOp;
/// A group of independent maps and loops with no reductions, such as the updates of all weights.
/// The call's inputs are those of its `parts`, joined in order, and so are its outputs.
extern const Op togetherOp;

/// Overwrites some places along `axis` of its first input, which is also its output. The other inputs are an
/// i64 index and the values. Out of range is dropped, and of repeated places any one wins. It is optional.
extern const Op assignOp;

/// The bytes of all its operands.
int64_t bytesMoved(const Call& call);

/// Complete and exact: calls with the same text can share compiled code.
std::string toString(const Call& call);

}  // namespace trestle
