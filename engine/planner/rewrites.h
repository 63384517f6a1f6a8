// The planner's passes over the graph, in the order they run.
#pragma once

#include <unordered_map>

#include "engine/context.h"
#include "engine/program.h"

namespace trestle {

/// Has ops leave out the outputs that nothing reads, where they can.
Program pruneOutputs(const Program& program);

/// Replaces each op that its engine declines with its definition.
Program expandDeclined(Program program);

/// Updates a large table without its dense gradient, where that has only a few rows.
Program splitSparseUpdates(Program program);

/// Merges duplicate nodes, and recomputes cheap maps (constants, broadcasts, widening casts) in the maps
/// that read them. Dead nodes go with every pass.
Program simplify(const Program& program);

/// Moves a fixed scale for each channel into the fixed weights of the product before it.
Program foldScales(const Program& program);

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

/// The outputs, then the new values of the variables.
Tensors rootsOf(const Program& program);
/// As for tensors, over the outputs and the updates.
Program rewrite(Program program, const std::function<Tensors(const Tensor&, const Tensors&)>& rule);
/// How often each node's outputs are read.
std::unordered_map<const Node*, int> countUses(const Program& program);
/// The context that a node runs on.
Context& contextOf(const Node& node);
/// Whether that context has a kernel for it.
bool isClaimed(const Node& node);

}  // namespace trestle
