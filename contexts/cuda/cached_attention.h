#pragma once

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

bool claimCachedAttention(Call& call);
codegen::Routine generateCachedAttention(const Call& call, const codegen::Target& target);

/// Defines the call's type T and sizes, and ATn(type, a, b, c), the address in operand n, for a kernel.
std::string cachedAttentionTerms(const Call& call, const std::vector<std::string>& addresses);

}  // namespace trestle::cuda
