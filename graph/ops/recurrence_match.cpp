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
    if (!findProduct() || !findUnits()) return {};
    const Tensor& matrix = iteration_.inputs[matrix_];
    // The product reads a copy of its state, which is rounded as the product needs.
    Recurrence loop{
        matrix,
        joined({cast(iteration_.inputs[multiplied_], matrix.dtype())}, part(iteration_.inputs, 0, states_)),
        {},
        {},
        units_,
        iteration_.attrs.integer("steps"),
        iteration_.attrs.integer("reverse") != 0};
    Tensors read = joined({product_, product_.node().inputs[0]}, part(body_.inputs, 0, states_));
    for (size_t i = states_; i < body_.inputs.size(); ++i) {
      if (i == matrix_) continue;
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
        if (x.node().op != nullptr && x.id() != product_.id()) blocks_[x.id()] = evaluate(x);
      }
      Scalars results;
      for (const Tensor& x : joined({body_.outputs[multiplied_]}, body_.outputs))
        results = joined(results, blocks_.at(x.id()));
      return results;
    }),
                1);
  }

 private:
  static int64_t widthOf(const Tensor& x) { return x.rank() == 0 ? 1 : x.size(-1); }
  int64_t blockCount(const Tensor& x) const { return std::max<int64_t>(widthOf(x) / units_, 1); }
  size_t numberOf(const Tensor& x) const {
    return std::ranges::find(body_.inputs, x.id(), &Tensor::id) - body_.inputs.begin();
  }

  /// There must be just one, of a state and a constant that nothing else reads.
  bool findProduct() {
    for (const Tensor& x : nodes_) {
      if (x.node().op == nullptr || keepsUnits(x.node())) continue;
      if (x.node().op != &matmulOp || product_ || x.rank() != 2) return false;
      product_ = x;
    }
    if (!product_ || iteration_.attrs.integer("steps") == 0) return false;
    const Tensor& left = product_.node().inputs[0];
    const Tensor& right = product_.node().inputs[1];
    multiplied_ = numberOf(isCast(left.node()) ? left.node().inputs[0] : left);
    matrix_ = numberOf(right);
    const auto readsMatrix = [&](const Tensor& x) {
      return x.id() != product_.id() && std::ranges::count(x.node().inputs, right.id(), &Tensor::id) > 0;
    };
    return multiplied_ < states_ && matrix_ >= states_ + iteration_.attrs.integer("sequences") &&
           matrix_ < body_.inputs.size() && std::ranges::none_of(nodes_, readsMatrix) &&
           std::ranges::count(body_.outputs, right.id(), &Tensor::id) == 0;
  }

  /// The widest block that every tensor is made of, unless it has one column and is only broadcast.
  bool findUnits() {
    const int64_t rows = product_.size(0);
    Tensors whole = joined(joined(part(body_.inputs, 0, states_), body_.outputs), {product_});
    for (const Tensor& x : nodes_) {
      if (numberOf(x) == matrix_) continue;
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
      blocks.push_back(ExprBuilder::current().splice(body, arguments)[body.results[0]].to(x.dtype()));
    }
    return blocks;
  }

  const Node& iteration_;
  const Subgraph& body_;
  size_t states_;
  Tensors nodes_;
  Tensor product_;
  /// Among the body's inputs.
  size_t multiplied_ = 0;
  size_t matrix_ = 0;
  int64_t units_ = 0;
  std::map<std::pair<uint64_t, int>, Scalars> blocks_;
};

}  // namespace

Tensors asRecurrence(const Node& iteration) { return Match(iteration).build(); }

}  // namespace trestle
