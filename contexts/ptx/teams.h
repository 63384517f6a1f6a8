// How the rows of a map or a reduction, and their elements, are shared among threads. It depends only on the
// shapes, so sums have the same order on every card.
#pragma once

#include "operand.h"
#include "routine.h"

namespace trestle::ptx {

struct Teams {
  /// `reduced` is 1 for each reduced axis. `vectors` says whether any operand has them.
  Teams(const Dims& shape, const Dims& reduced, bool vectors);

  int64_t blocks() const { return divideUp(rows, blockThreads / size); }
  /// How often a thread goes round its loop, if the row is not split.
  int64_t rounds() const { return divideUp(length, size); }
  /// For the snippets `map`, `reduction` and `pass`.
  Holes holes(int64_t parts) const;
  /// Gives each member the team's combined value of a register.
  std::string combine(const std::string& name, const std::string& primitive, int type) const;

  /// Whether the innermost axis is reduced. Lanes are then elements of one row, and otherwise rows.
  bool alongRows;
  int64_t lanes;
  /// The shape in steps of `lanes`, with 0 for the axes of the other kind.
  Dims rowShape;
  Dims elementShape;
  int64_t rows = 1;
  int64_t length = 1;
  /// Threads in a team: a power of two.
  int64_t size;
};

}  // namespace trestle::ptx
