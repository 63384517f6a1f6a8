// The planner's passes over the graph, in the order they run.
#pragma once

#include "engine/context.h"
#include "engine/program.h"

namespace trestle {

/// Has ops leave out the outputs that nothing reads, where they can.
Program pruneOutputs(const Program& program);

/// Replaces each op that its engine declines with its definition.
Program expandDeclined(Program program);

/// Merges duplicate nodes, and recomputes cheap maps (constants, broadcasts, widening casts) in the maps
/// that read them. Dead nodes go with every pass.
Program simplify(const Program& program);

struct Hoisted {
  Program step;
  /// Brings the new variables up to date. It must run before `step` whenever its own inputs have changed.
  Program prologue;
};
/// Keeps values that depend on variables alone in variables of their own. A cast of a weight that the step
/// updates is kept too, and is updated along with the weight.
Hoisted hoistVariableWork(const Program& program);

/// Attaches maps to the ops that feed them, where the engine takes an epilogue.
Program attachEpilogues(const Program& program);

/// The context that a node runs on.
Context& contextOf(const Node& node);
/// Whether that context has a kernel for it.
bool isClaimed(const Node& node);

}  // namespace trestle
