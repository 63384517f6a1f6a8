// A weight's gradient need never be whole: its update can take each piece while that is in the cache.
#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// Its two `parts` are a matmul with no epilogue, and a loop over the result, with no reduction or position.
/// That result is the loop's input number `product`. Each other operand of the loop is one value, or is laid
/// out like the result. The call's inputs are the factors, then the loop's other inputs.
extern const Op productLoopOp;

/// Joins a product and the only loop that reads it, where the context claims that. It runs in the loop's
/// place.
void joinProductLoops(Schedule& schedule);

}  // namespace trestle
