#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

bool claimCachedAttention(Call& call);
codegen::Routine generateCachedAttention(const Call& call);

}  // namespace trestle::cuda
