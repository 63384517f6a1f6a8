#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// A whole recurrence as one launch. Nothing if the device has no clusters or the matrices do not fit one.
std::optional<codegen::Routine> generateRecurrence(const Call& call, const codegen::Target& target);

}  // namespace trestle::cuda
