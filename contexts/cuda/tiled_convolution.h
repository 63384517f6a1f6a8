#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// Ways to run a convolution or its input gradient on Hopper's matrix units, with channels-last operands.
/// None unless it has a stride of 1, 16-bit floats, and up to 64 channels to sum over.
std::vector<codegen::Routine> generateTiledConvolutions(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
