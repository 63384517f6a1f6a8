#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// For a call that Sorting::claim has accepted.
codegen::Routine generateSort(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
