// A step of generation is hundreds of calls that each take less time than a launch, one after another. These
// passes make that chain short, and leave it without branches.
#pragma once

#include "engine/planner/linked.h"

namespace trestle {

/// Its `parts` are linked, and run in order. They are stored products of one input, or a cached attention,
/// after the loops that feed them; or else assignments to different variables.
extern const Op bundleOp;

/// For a stored product or a cached attention: whether that input is final before the step's first launch.
bool isReadyAtStart(const Call& call, size_t input);

/// Makes the first kind, where the context claims it. It runs before the updates are placed.
void joinBundles(Schedule& schedule);

/// Moves a step's many small assignments, such as those to a KV cache, to its end, as one call.
void gatherAssignments(Schedule& schedule);

}  // namespace trestle
