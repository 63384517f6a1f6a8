#pragma once

#include <optional>

#include "engine/call.h"

namespace trestle {

/// For a call that placeUpdates has given the attribute `background`: the input that this output overwrites.
std::optional<size_t> replacedInput(const Call& call, size_t output);

}  // namespace trestle
