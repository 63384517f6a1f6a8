#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

bool claimNonzero(Call& call);
codegen::Routine generateNonzero(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
