// The kernel generator's entry points. It touches no device, and knows no GPU language but through dialect.h.
#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::codegen {

/// How the generator handles one op.
struct Generator {
  const Op* op = nullptr;
  /// As KernelRule::claim.
  bool (*claim)(Call& call, const Target& target) = nullptr;
  Routine (*generate)(const Call& call, const Target& target, bool deterministic) = nullptr;
  /// Whether it takes any epilogue, and whether its outputs may have any gapless layout.
  bool epilogues = false;
  bool anyLayout = false;
};

/// For every op but the products. The lists below are parts of it.
std::vector<Generator> generators();
std::vector<Generator> poolGenerators();
/// Gather, scatter-add and assign.
std::vector<Generator> indexGenerators();
std::vector<Generator> rmsNormGenerators();

/// A matmul or one of the three convolutions, with any strides and epilogue, computed directly and without
/// matrix units. It beats libraries where the work is small or too narrow for them, and nowhere else.
/// Each of `boldnesses` may give another tiling, to be timed against the rest; the likeliest is first.
Routine generateProduct(const Call& call, const Target& target, int boldness);
inline constexpr std::array boldnesses{2, 0, 1, 3, 4};
/// A map whose large operands are not all laid out alike, in bands of this many along the axis that most
/// follow, so that neighbouring threads move whole sectors of the others too. Nothing for any other call.
std::optional<Routine> generateInBands(const Call& call, const Target& target, int64_t band);
Routine generateCopy(const Operand& from, const Operand& to, const Target& target);
/// Copies an image so that it starts `shift` rows and columns further on, with zeros where it does not reach.
Routine generateShift(const Operand& from, const Operand& to, const Dims& shift, const Target& target);
/// Applies the call's epilogue, in place, to a result that is already in its output.
Routine generateEpilogue(const Call& call, const Target& target);

}  // namespace trestle::codegen
