// Recognises a recurrence in the body of a loop, by following its tensors block by block.
#include <map>
#include <numeric>

#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"
#include "graph/ops/recurrence.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// More than any cell has: such a body only happens to have widths with a common divisor.
constexpr int64_t mostBlocks = 8;

/// Whether each element of the result comes from the same row and unit of the inputs.
bool keepsUnits(const Node& node) {
  if (node.op == &mapOp) return std::ranges::all_of(node.attrs.expr("body").code, isFloat, &Instr::type);
  const bool cuts = node.op == &concatOp || (node.op == &sliceOp && node.attrs.integer("step") == 1);
  return cuts && node.attrs.integer("axis") == 1;
}

class Match {
 public:
  explicit Match(const Node& iteration)
      : iteration_(iteration),
        body_(iteration.attrs.subgraph("body")),
        states_(iteration.attrs.integer("states")),
        nodes_(sortedNodes(joined(body_.inputs, body_.outputs))) {}

  Tensors build() {
    if (!findProducts() || !findUnits()) return {};
    Recurrence loop{.units = units_,
                    .steps = iteration_.attrs.integer("steps"),
                    .reverse = iteration_.attrs.integer("reverse") != 0};
    // A product reads a state of its own, which is rounded as the product needs.
    Tensors lefts;
    for (const Tensor& product : products_) {
      const Tensor& left = product.node().inputs[0];
      loop.matrices.push_back(iteration_.inputs[numberOf(product.node().inputs[1])]);
      loop.states.push_back(lefts.empty() ? cast(iteration_.inputs[multiplied_], left.dtype())
                                          : full(left.type(), 0));
      lefts.push_back(lefts.empty() ? body_.outputs[multiplied_] : left);
    }
    loop.states = joined(loop.states, part(iteration_.inputs, 0, states_));
    Tensors read =
        joined(joined(products_, part(loop.states, 0, lefts.size())), part(body_.inputs, 0, states_));
    for (size_t i = states_; i < body_.inputs.size(); ++i) {
      if (isMatrix(body_.inputs[i])) continue;
      const Tensor& x = body_.inputs[i];
      const bool moves = iteration_.inputs[i].rank() > x.rank();
      loop.sequences.push_back(
          reshape(iteration_.inputs[i], {moves ? loop.steps : 1, x.rank() == 2 ? x.size(0) : 1, widthOf(x)}));
      read.push_back(x);
    }
    for (const Tensor& output : part(body_.outputs, states_))
      loop.stacks.push_back({output.dtype(), output.size(1)});

    return part(loop.apply([&](const Scalars& inputs) {
      auto next = inputs.begin();
      for (const Tensor& x : read) {
        const auto last = next + blockCount(x);
        blocks_[x.id()] = {next, last};
        next = last;
      }
      for (const Tensor& x : nodes_) {
        if (x.node().op != nullptr && x.node().op != &matmulOp) blocks_[x.id()] = evaluate(x);
      }
      Scalars results;
      for (const Tensor& x : joined(lefts, body_.outputs)) results = joined(results, blocks_.at(x.id()));
      return results;
    }),
                products_.size());
  }

 private:
  static int64_t widthOf(const Tensor& x) { return x.rank() == 0 ? 1 : x.size(-1); }
  int64_t blockCount(const Tensor& x) const { return std::max<int64_t>(widthOf(x) / units_, 1); }
  size_t numberOf(const Tensor& x) const {
    return std::ranges::find(body_.inputs, x.id(), &Tensor::id) - body_.inputs.begin();
  }

  bool isMatrix(const Tensor& x) const {
    return std::ranges::any_of(products_, [&](const Tensor& y) { return y.node().inputs[1].id() == x.id(); });
  }

  /// Each must be with a constant that has no other use, and the first must be of a state.
  bool findProducts() {
    Tensors others = body_.outputs;
    for (const Tensor& x : nodes_) {
      const Node& node = x.node();
      if (node.op == nullptr || keepsUnits(node)) {
        others = joined(others, node.inputs);
        continue;
      }
      if (node.op != &matmulOp || x.rank() != 2) return false;
      products_.push_back(x);
      others.push_back(node.inputs[0]);
      const size_t matrix = numberOf(node.inputs[1]);
      if (matrix < states_ + iteration_.attrs.integer("sequences") || matrix == body_.inputs.size() ||
          x.dtype() != products_[0].dtype())
        return false;
    }
    if (products_.empty() || iteration_.attrs.integer("steps") == 0) return false;
    const Tensor& left = products_[0].node().inputs[0];
    multiplied_ = numberOf(isCast(left.node()) ? left.node().inputs[0] : left);
    return multiplied_ < states_ &&
           std::ranges::none_of(others, [&](const Tensor& x) { return isMatrix(x); });
  }

  /// The widest block that every tensor is made of, unless it has one column and is only broadcast.
  bool findUnits() {
    const int64_t rows = products_[0].size(0);
    Tensors whole = joined(joined(part(body_.inputs, 0, states_), body_.outputs), products_);
    for (const Tensor& product : products_) whole.push_back(product.node().inputs[0]);
    for (const Tensor& x : nodes_) {
      if (isMatrix(x)) continue;
      if (x.rank() > 2 || x.count() == 0 || !isFloat(x.dtype()) ||
          (x.rank() == 2 && x.size(0) != 1 && x.size(0) != rows))
        return false;
      if (widthOf(x) > 1) units_ = std::gcd(units_, widthOf(x));
      if (x.node().op == &sliceOp) units_ = std::gcd(units_, x.node().attrs.integer("start"));
      if (x.node().op == &sliceOp || x.node().op == &concatOp)
        whole = joined(joined(whole, {x}), x.node().inputs);
    }
    for (const Tensor& x : whole) {
      if (x.rank() != 2 || x.size(0) != rows) return false;
      units_ = std::gcd(units_, x.size(1));
    }
    return std::ranges::all_of(nodes_, [&](const Tensor& x) { return blockCount(x) <= mostBlocks; });
  }

  Scalars evaluate(const Tensor& x) const {
    const Node& node = x.node();
    if (node.op == &sliceOp) {
      const int64_t first = node.attrs.integer("start") / units_;
      return part(blocks_.at(node.inputs[0].id()), first, first + blockCount(x));
    }
    Scalars blocks;
    for (size_t i = 0; node.op == &concatOp && i < node.inputs.size(); ++i)
      blocks = joined(blocks, blocks_.at(node.inputs[i].id()));
    while (std::ssize(blocks) < blockCount(x)) {
      Scalars arguments;
      for (const Tensor& input : node.inputs)
        arguments.push_back(blocks_.at(input.id())[widthOf(input) == 1 ? 0 : blocks.size()]);
      const Expr& body = node.attrs.expr("body");
      blocks.push_back(ExprBuilder::current().resultOf(body, arguments).to(x.dtype()));
    }
    return blocks;
  }

  const Node& iteration_;
  const Subgraph& body_;
  size_t states_;
  Tensors nodes_;
  /// In an order in which they can be worked out.
  Tensors products_;
  /// Among the body's inputs.
  size_t multiplied_ = 0;
  int64_t units_ = 0;
  std::map<std::pair<uint64_t, int>, Scalars> blocks_;
};

}  // namespace

Tensors asRecurrence(const Node& iteration) { return Match(iteration).build(); }

}  // namespace trestle
