#pragma once

#include "formats/description.h"

namespace trestle {

/// Replaces each `[block]` that has a `repeat` key, and the `[block/...]` sections after it, with that many
/// copies of those. Throws if the result would be too large.
Description expandRepeats(const Description& description);

}  // namespace trestle
