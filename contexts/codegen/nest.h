// A Loop whose operands may also be read through sliding windows and lists of positions. That is enough to
// state maps, reductions, products, pooling and gathers alike, so one writer makes the kernels of them all.
#pragma once

#include "contexts/codegen/routine.h"
#include "engine/loop.h"

namespace trestle::codegen {

/// A place along one axis of an operand: (index . weights + offset) / divisor, rounded down.
/// Where it is outside the axis, the operand reads as 0.
struct Lookup {
  Dims weights;
  int64_t offset = 0;
  int64_t divisor = 1;
  /// Whether a remainder also counts as outside.
  bool exact = false;
  /// If not negative, the place is instead the value of this input.
  int input = -1;
  /// Of the operand's axis.
  int64_t size = 0;
  int64_t stride = 0;
};

struct Access {
  DType dtype = DType::f32;
  /// One per axis of the nest, in elements.
  Dims strides;
  int64_t alignment = bufferAlignment;
  /// It starts `offset` bytes after this one of the routine's addresses.
  int argument = 0;
  int64_t offset = 0;
  std::vector<Lookup> lookups;
  /// For an output, if not negative: the input that has its old values. A vector is then stored only if the
  /// macro SAME, which the routine must supply, is false for the new and the old.
  int replaces = -1;

  bool variesAlong(int axis) const;
};

struct Nest {
  Nest() = default;
  /// The operands are numbered from 0, inputs first. A map has no rows: all its axes count as reduced.
  explicit Nest(const Loop& loop);

  /// Rearranges the axes, outermost first, and drops those of size 1.
  void reorder(const Dims& order);
  bool variesInRow(const Dims& strides) const;
  bool variesInRow(const Access& access) const;
  /// For each instruction, the longest chain of reductions that it waits for.
  std::vector<int> stages() const;
  /// As in Loop.
  int passes() const;
  /// The product of the reduced axes' sizes, or of the kept axes', in units of `tile` if one is given.
  int64_t count(bool ofReduced, const Dims& tile = {}) const;
  /// Whether any index or offset may be past 2^31.
  bool isHuge() const;

  Dims shape;
  /// 1 for each reduced axis, else 0.
  Dims reduced;
  std::vector<Access> inputs;
  std::vector<Access> outputs;
  /// Its positions have one weight per axis.
  Expr body;
};

}  // namespace trestle::codegen
