// Ranks with uneven shares of a batch get different schedules, yet their collectives must pair up. So all
// operands are row-major, and each collective reads a token from the one before it, which no pass can
// reorder.
#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// Waits for the collective on the host that has the same operands.
extern const Op awaitOp;

/// Whether it is a collective that its context has no kernel for, or the end of one.
bool runsOnHost(const Call& call);
/// Whether it is a collective that should run beside other work.
bool overlaps(const Call& call);

/// Gives each collective one flat input and one flat output, and no token. The kernels that feed an
/// all_reduce then write straight into its bucket. No pass that moves tasks may follow.
void packCollectives(Schedule& schedule);

/// What ranks must have in common to run their schedules together; empty if there is no collective.
std::string signatureOf(const Schedule& schedule);

}  // namespace trestle
