// Values that are the same at every run.
#pragma once

#include <unordered_set>

#include "engine/program.h"

namespace trestle {

/// Its input. If that is fixed, it is worked out only when the variables behind it change, whatever ops it
/// takes; unmarked, only maps are. Plans that keep the same value share it.
extern const Op keepOp;
Tensor keep(const Tensor& x);

std::unordered_set<const Variable*> updatedBy(const Program& program);

/// The nodes that depend on no input, and on no variable that the program updates.
std::unordered_set<const Node*> fixedNodes(const Program& program);

}  // namespace trestle
