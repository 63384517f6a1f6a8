#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// For a call with the attribute `background`: a large update that leaves room for short kernels beside it.
codegen::Routine generateInBackground(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
