#include "engine/planner/keep.h"

#include "engine/planner/rewrites.h"
#include "graph/op.h"

namespace trestle {

const Op keepOp{.name = "keep", .definition = [](const Tensors& in, const Attrs&) { return in; }};

Tensor keep(const Tensor& x) { return makeNode(keepOp, {x}, {}, {x.type()})[0]; }

std::unordered_set<const Variable*> updatedBy(const Program& program) {
  std::unordered_set<const Variable*> updated;
  for (const Update& update : program.updates) updated.insert(update.variable.get());
  return updated;
}

std::unordered_set<const Node*> fixedNodes(const Program& program) {
  const auto updated = updatedBy(program);
  std::unordered_set<const Node*> fixed;
  for (const Tensor& first : sortedNodes(rootsOf(program))) {
    const Node& node = first.node();
    const auto isFixed = [&](const Tensor& input) { return fixed.contains(&input.node()); };
    if (node.op != nullptr ? std::ranges::all_of(node.inputs, isFixed)
                           : node.variable && !updated.contains(node.variable.get()))
      fixed.insert(&node);
  }
  return fixed;
}

}  // namespace trestle
