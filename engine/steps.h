// Runs a call as a few smaller calls that are repeated, with addresses that move along at each step.
#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// For iterateOp, on any context.
void claimIteration(Call& call);
std::unique_ptr<Kernel> createIteration(const Call& call, Context& context, Stream& stream);

/// For chainOp, on this many of its samples.
std::unique_ptr<Kernel> createChain(const Call& call, int64_t samples, Context& context, Stream& stream);

/// For a recurrence as a product and a loop at each stage. The context's loops must take outputs with gaps.
/// On the host an f32 product has further inputs: the matrices that the loop will touch, for it to fetch
/// meanwhile. Its attribute `read` says how many of them are read; the rest are written.
KernelRule steppedRecurrenceRule(Context& context);

}  // namespace trestle
