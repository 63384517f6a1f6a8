// Cached attention on the matrix units.
#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// For cachedAttentionOp in 16 bits, with heads that are multiples of 32 up to 128 wide, or for a bundle of
/// it after the maps that give its queries, keys or values.
std::optional<codegen::Routine> generatePagedAttention(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
