// A map, a reduction or a fused group of them, in the one form that kernel generators work from.
//
// Think of rows and elements. A row is a position on the kept axes; its elements run over the reduced
// axes. Work proceeds in stages: a stage's per-row values, then one pass over the row's elements, which
// feeds the reductions that the next stage reads. Softmax has three stages; a plain map has one.
#pragma once

#include <optional>

#include "engine/call.h"

namespace trestle {

/// A loop that also reduces across its rows, as a norm's gradient does for its weights. It is optional, and
/// has the attributes of loopOp, whose `axes` may be empty. Some outputs are tallies: the body gives a term
/// for each element, and those that the output's shape broadcasts over are combined. The body reads no tally.
extern const Op talliedLoopOp;
/// How the terms of a call's output are combined, if it is a tally.
std::optional<Prim> tallyOf(const Call& call, size_t output);
Attrs withTally(const Attrs& attrs, size_t output, Prim combine);

struct Loop {
  /// How often a value changes: never, with the row, or with the element.
  /// Without reduced axes there are no rows, and all that is not uniform is per element.
  enum class Level : uint8_t { uniform, row, element };

  struct Access {
    DType dtype;
    /// One per axis of the loop, in elements; 0 where it is broadcast.
    Dims strides;
    int64_t alignment;
  };

  /// Takes a call to mapOp, reduceOp, loopOp or talliedLoopOp.
  explicit Loop(const Call& call);

  /// At least one axis, in the memory order of most of the data, outermost first. Axes of size 1 are gone,
  /// and neighbours that every operand steps through evenly are merged.
  Dims shape;
  /// 1 for each reduced axis, else 0.
  Dims reduced;
  std::vector<Access> inputs;
  std::vector<Access> outputs;
  /// Its positions have one weight per axis of the loop. A reduction runs over all of a row's elements,
  /// whatever the level of its argument, and is per row.
  Expr body;
  /// For each instruction.
  std::vector<Level> levels;
  /// For each instruction: the longest chain of reductions that it waits for.
  std::vector<int> stages;

  bool reduces() const { return reduced.contains(1); }
  /// The level at which an access or position with these strides varies. An output is stored per element
  /// if its strides say so or the loop does not reduce, and otherwise once per row.
  Level levelOf(const Dims& strides) const;
  /// How many passes over a row's elements it takes. With one, a row can be split between workers,
  /// since only per-row values read the reductions.
  int passes() const;
  /// The sizes of the kept axes and of the reduced axes, multiplied.
  int64_t rows() const;
  int64_t rowLength() const;
};

}  // namespace trestle
