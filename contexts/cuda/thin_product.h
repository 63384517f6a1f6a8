// Products of a few rows with stored matrices, which take as long as reading those does.
#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// For storedProductOp, with any epilogue.
bool claimThinProduct(Call& call, const codegen::Target& target);
/// For such a call, or a bundle of one or two after at most one loop over their input's rows.
std::optional<codegen::Routine> generateThinProduct(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
