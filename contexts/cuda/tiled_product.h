// Hopper's own kernel for productLoopOp.
#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// Whether it can run the call, and sooner than a library's product and then the loop would.
bool claimTiledProduct(const Call& call, const codegen::Target& target);
codegen::Routine generateTiledProduct(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
