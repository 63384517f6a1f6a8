// A stretch of a step in which the samples do not meet, offered to a context as one call.
#pragma once

#include "engine/planner/linked.h"

namespace trestle {

/// Its `parts` are linked matmuls, maps, reductions and loops, in order. Attribute `samples` is the batch's
/// size. The context works out whether a few samples at a time can be taken through them all, with only sums
/// over the samples left for the end. It is first asked about each part alone, to say whether that could be
/// in one.
extern const Op stretchOp;

/// Replaces the longest runs of tasks that their context claims.
void joinStretches(Schedule& schedule, int64_t samples);

}  // namespace trestle
