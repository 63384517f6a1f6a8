// Layers declare nothing, so this holds for users' layers too. The network is traced for a number of rows
// that no other size is a multiple of. That marks the rows' axis in every tensor, and each core op must leave
// it alone.
#include "language/row_mixing.h"

#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "layers/decoding.h"
#include "model/network.h"

namespace trestle {
namespace {

/// Stands for attention, with a row for each of its operands' rows.
const Op attendedOp{.name = "attended"};

class Probe final : public Decoding {
 public:
  Probe(int64_t rows, int64_t context)
      : Decoding(placeholder({DType::i64, {1, rows}}), context), rows_(rows) {}

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                const Attending& /*how*/) override {
    return makeNode(attendedOp, {query, key, value}, {},
                    {{query.dtype(), query.shape().with(3, value.size(3))}})[0];
  }

  bool keepsRowsApart(const Node& node) const {
    const auto hasRows = [&](const Tensor& x) { return x.count() % rows_ == 0; };
    if (node.op == nullptr) return true;
    if (std::ranges::none_of(node.inputs, hasRows) &&
        std::ranges::none_of(node.types,
                             [&](const TensorType& type) { return type.shape.count() % rows_ == 0; }))
      return true;
    const Dims& shape = node.types[0].shape;
    const int axis = axisOfRows(shape);
    if (axis < 0) return false;
    if (node.op == &attendedOp) return axis == 2;
    if (node.op == &mapOp) {
      return std::ranges::none_of(node.attrs.expr("body").positions, [&](const Dims& weights) {
        return shape.size() - axis <= weights.size() && weights[axis - shape.size()] != 0;
      });
    }
    if (node.op == &gatherOp)
      return hasRows(node.inputs[0]) != hasRows(node.inputs[1]) &&
             (hasRows(node.inputs[1]) || node.attrs.integer("axis") != axis);
    if (node.op->name == "reshape") {
      const Dims& from = node.inputs[0].shape();
      return from.slice(0, axisOfRows(from)).count() == shape.slice(0, axis).count();
    }
    if (node.attrs.has("axis") && node.attrs.integer("axis") == axis) return false;
    return node.op->view != nullptr || node.op == &concatOp || node.op == &matmulOp || node.op == &reduceOp;
  }

 private:
  /// Negative unless there is exactly one.
  int axisOfRows(const Dims& shape) const {
    const auto* const found = std::ranges::find(shape, rows_);
    const auto axis = static_cast<int>(found - shape.begin());
    return found != shape.end() && shape.with(axis, 1).count() % rows_ != 0 ? axis : -1;
  }

  int64_t rows_;
};

Tensors traceFor(Network& network, size_t input, int64_t rows, Decoding* decoding) {
  Tensors inputs;
  for (const Field& field : network.inputFields())
    inputs.push_back(placeholder({DType::f32, {1, 1, 1, inputs.size() == input ? rows : field.shape[2]}}));
  return network.results(network.trace(inputs, false, {}, decoding));
}

int64_t unusedPrime(const Tensors& nodes) {
  for (int64_t number = 101;; number += 2) {
    bool isFree = std::ranges::none_of(
        nodes, [&](const Tensor& x) { return x.count() > 0 && x.count() % number == 0; });
    for (int64_t factor = 3; factor * factor <= number; factor += 2) isFree = isFree && number % factor != 0;
    if (isFree) return number;
  }
}

/// The first node that mixes rows, and is no better for being replaced with its definition.
const Site* firstMixing(const Probe& probe, const Tensors& roots) {
  for (const Tensor& first : sortedNodes(roots)) {
    const Node& node = first.node();
    if (node.op == nullptr || node.op->definition == nullptr) {
      if (probe.keepsRowsApart(node)) continue;
      return node.site.get();
    }
    const SiteScope scope(node.site);
    Tensors inputs;
    for (const Tensor& input : node.inputs) inputs.push_back(placeholder(input.type()));
    if (firstMixing(probe, node.op->definition(inputs, node.attrs)) != nullptr) return node.site.get();
  }
  return nullptr;
}

}  // namespace

std::string findRowMixing(Network& network, size_t input, const std::set<std::string>& bystanders) {
  const SiteScope scope(network.home());
  const int64_t context = network.inputFields()[input].shape[2];
  const int64_t rows = unusedPrime(sortedNodes(traceFor(network, input, context, nullptr)));
  Probe probe(rows, context);
  probe.bystanders = bystanders;
  try {
    const Site* site = firstMixing(probe, traceFor(network, input, rows, &probe));
    return site != nullptr ? site->layer : "";
  } catch (const InputError& problem) {
    // The layer that it names takes only so many rows.
    for (const int layer : network.graph().order) {
      const Layer& own = network.layerAt(layer);
      if (std::string_view(problem.what()).find(own.label()) != std::string_view::npos) return own.getName();
    }
    throw;
  }
}

}  // namespace trestle
