#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// A stretchOp over narrow rows, such as a whole step of a small MLP. Nothing if its parts have another form,
/// do not fit in shared memory, or are too few to gain from it.
std::optional<codegen::Routine> generateStretch(const Call& call, const codegen::Target& target, bool tf32);

/// Whether a loop over this domain has the narrow rows, one for each sample, that a stretch takes.
bool suitsStretch(const Dims& domain);

}  // namespace trestle::cuda
