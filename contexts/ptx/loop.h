// A TrestleLoop that can be edited, so that the engine can make loops of its own.
#pragma once

#include "teams.h"

namespace trestle::ptx {

struct Loop {
  Dims shape;
  Dims reduced;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::vector<TrestleInstruction> code;
  /// The instruction that gives each output.
  std::vector<int32_t> results;
  std::vector<Dims> positions;

  Teams teams() const;
  /// Whether an operand or a position with these strides changes within a row.
  bool isPerElement(const Dims& strides) const;
  /// Adds an input and the instruction that reads it, whose number it returns.
  int32_t read(const Operand& input);
  /// With several parts, each reduces its own share of a row.
  Step step(int64_t parts = 1) const;
};

/// Sums `parts` consecutive arrays of `count` elements into a gapless one. With one part it only converts.
Step sumParts(Operand from, Operand to, int64_t count, int64_t parts);
Step fillWithZeros(Operand to, int64_t count);

}  // namespace trestle::ptx
