#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// For bundleOp; nothing if it is to be declined.
std::optional<codegen::Routine> generateBundle(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
