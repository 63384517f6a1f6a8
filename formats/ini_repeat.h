#pragma once

#include <cstdint>

#include "formats/description.h"

namespace trestle {

/// Replaces each `[block]` that has a `repeat` key, and the `[block/...]` sections after it, with that many
/// copies of those. Throws if there would be more than `limit` sections.
Description expandRepeats(const Description& description, int64_t limit);

}  // namespace trestle
