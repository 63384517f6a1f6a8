#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// Takes the routine of a large map, or of several together, and has it leave room for short kernels beside
/// it.
codegen::Routine inBackground(codegen::Routine routine, const codegen::Target& target);

}  // namespace trestle::cuda
