// The gradient of an embedding is zero but for a few rows, yet an optimizer with momentum changes every row.
// So the update is split, with the same result. The whole table is updated as if its gradient were zero,
// which need not wait for the backward pass or read a gradient. Then the rows that have one are put in.
#include <map>

#include "engine/planner/rewrites.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"

namespace trestle {
namespace {

/// The parts of an element-wise function of a scatter_add and of variables.
class Split {
 public:
  explicit Split(const Tensor& scatter)
      : scatter_(scatter),
        index_(scatter.node().inputs[1]),
        axis_(static_cast<int>(scatter.node().attrs.integer("axis"))) {
    // An id may come several times. One of its places gets the sum of their terms, and is the one stored.
    const Tensor places = mapAs(index_.type(), [] { return indexAlong(-1); });
    const Tensor chosen =
        gather(assign(full({DType::i64, {scatter.size(axis_)}}, -1), index_, places, 0), index_, 0);
    targets_ = map([](Scalar id, Scalar chosen) { return select(equal(chosen, indexAlong(-1)), id, -1); },
                   index_, chosen);
    // An id that is out of range has read 0, and must not add to the first place.
    const Tensor owners = map(
        [&](Scalar id, Scalar chosen) {
          return select((id >= 0) & (id < static_cast<double>(scatter.size(axis_))), chosen, -1);
        },
        index_, chosen);
    known_[scatter.id()] = {full(scatter.type(), 0),
                            scatterAdd(scatter.node().inputs[0], owners, axis_, index_.count()), true};
  }

  /// The value as an assignOp, or as it is if it has another form.
  Tensor of(const Tensor& value) {
    const Parts parts = partsOf(value);
    return parts.sparse && parts.rows ? assign(parts.whole, targets_, parts.rows, axis_) : value;
  }

 private:
  struct Parts {
    Tensor whole;
    /// No tensor if it cannot be split.
    Tensor rows;
    /// Whether the scatter is in it.
    bool sparse = false;
  };

  static Tensor assign(const Tensor& base, const Tensor& index, const Tensor& values, int64_t axis) {
    return makeNode(assignOp, {base, index, values}, {{"axis", axis}}, {base.type()})[0];
  }

  Parts partsOf(const Tensor& x) {
    if (const auto found = known_.find(x.id()); found != known_.end()) return found->second;
    const Node& node = x.node();
    if (x.count() == 1) return {x, x};
    if (x.shape() != scatter_.shape() || &contextOf(node) != &contextOf(scatter_.node())) return {};
    if (node.variable) return known_[x.id()] = {x, gather(x, index_, axis_)};
    if (node.op != &mapOp || !node.attrs.expr("body").positions.empty()) return {};
    Tensors wholes;
    Tensors rows;
    bool sparse = false;
    for (const Tensor& input : node.inputs) {
      const Parts parts = partsOf(input);
      if (!parts.rows) return known_[x.id()] = {};
      wholes.push_back(parts.whole);
      rows.push_back(parts.rows);
      sparse = sparse || parts.sparse;
    }
    const TensorType few{x.dtype(), x.shape().with(axis_, index_.count())};
    return known_[x.id()] = {makeNode(mapOp, wholes, node.attrs, node.types)[0],
                             makeNode(mapOp, rows, node.attrs, {few})[0], sparse};
  }

  Tensor scatter_;
  Tensor index_;
  int axis_;
  Tensor targets_;
  std::map<std::pair<uint64_t, int>, Parts> known_;
};

bool isSparse(const Tensor& x) {
  constexpr int64_t worthwhile = int64_t{1} << 20;
  const Node& node = x.node();
  return node.op == &scatterAddOp && x.type().bytes() >= worthwhile &&
         node.inputs[0].count() * 4 <= x.count();
}

}  // namespace

Program splitSparseUpdates(Program program) {
  for (const Tensor& scatter : sortedNodes(rootsOf(program))) {
    if (!isSparse(scatter)) continue;
    const SiteScope scope(scatter.node().site);
    Split split(scatter);
    Program changed = program;
    bool claimed = true;
    for (Update& update : changed.updates) {
      update.value = split.of(update.value);
      claimed = claimed && (update.value.node().op != &assignOp || isClaimed(update.value.node()));
    }
    // Nothing is gained if the dense gradient is still needed, as for clipping.
    if (claimed && !countUses(changed).contains(&scatter.node())) program = std::move(changed);
  }
  return program;
}

}  // namespace trestle
