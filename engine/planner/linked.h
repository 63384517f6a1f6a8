// Several tasks as one call, whose parts pass values to each other.
#pragma once

#include "engine/planner/loops.h"

namespace trestle {

/// The memory of a part's operand, counting its inputs first. The lowest numbers are the inputs of the whole
/// call, the next its outputs, and the rest need no memory outside it.
int64_t linkOf(const Call& part, size_t operand);

/// `head`, with the calls of `members` as its parts, if their context claims that. They are in ascending
/// order. Only an assignOp may write a variable.
std::optional<Task> linkTasks(const Schedule& schedule, const Uses& uses, const std::vector<int>& members,
                              Call head);

}  // namespace trestle
