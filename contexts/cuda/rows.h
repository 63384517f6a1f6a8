// Loops whose rows stay on the chip from the first pass to the last, so that each tensor crosses memory once.
#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// Whether they are enough for these kernels to pay.
bool areManyRows(int64_t rows, int64_t length, const codegen::Target& target);
/// Takes a talliedLoopOp, or a loopOp whose rows are too long for registers.
bool claimRows(Call& call, const codegen::Target& target);
/// The ways to run a call, the likeliest first; none unless it is claimed.
std::vector<codegen::Routine> generateRows(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
