#include "graph/ops/classes.h"

#include <bit>
#include <ranges>

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Scalar isClass(Scalar id) { return equal(id, indexAlong(-1)); }

/// The same for a row of this many. Wide integers would be most of a GPU's work for each logit.
Scalar isClass(Scalar id, int64_t classes) {
  if (classes >= int64_t{UINT32_MAX}) return isClass(id);
  const Scalar within = select(id < 0, -1, minimum(id.to(DType::i64), static_cast<double>(classes)));
  return equal(within.to(DType::u32), indexAlong(-1).to(DType::u32));
}

const Op oneHotOp{
    .name = "one_hot",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      if (in[0].rank() == 0 || in[0].size(-1) != 1 || isFloat(in[0].dtype()))
        throw InputError("needs integers whose last axis has size 1, not {}", toString(in[0].type()));
      return {mapAs(
          {static_cast<DType>(attrs.integer("dtype")), in[0].shape().with(-1, attrs.integer("classes"))},
          [](Scalar id) { return isClass(id); }, in[0])};
    },
};

/// (x [rows, width], table [classes, width], then for each chunk of rows its product and its losses) -> all
/// the losses. The gradient finishes with one chunk before it starts on the next, and leaves no product
/// waiting.
const Op chunkedOp{
    .name = "chunked",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      Tensors losses;
      for (size_t i = 3; i < in.size(); i += 2) losses.push_back(in[i]);
      return {concat(losses)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      const Tensor& table = b.inputs[1];
      // A total in 16 bits halves the traffic, but is rounded once for each chunk.
      constexpr size_t fewChunks = 8;
      const DType totalType =
          b.inputs.size() / 2 - 1 <= fewChunks ? table.dtype() : computeType(table.dtype());
      Tensors pulls;
      Tensor total;
      int64_t start = 0;
      for (size_t i = 2; i < b.inputs.size(); i += 2) {
        const Tensor& product = b.inputs[i];
        const int64_t stop = start + product.size(0);
        const Tensor slopes =
            gradients({b.inputs[i + 1]}, {slice(b.upstream[0], 0, start, stop)}, {product})[0];
        const SiteScope scope(product.node().site);
        pulls.push_back(matmul(slopes, table));
        const Tensor term = matmul(transpose(slopes), product.node().inputs[0]);
        total = total ? term + total : cast(term, totalType);
        start = stop;
      }
      return {concat(pulls), cast(total, table.dtype())};
    },
};

/// The losses of classEntropyOp; no tensor unless its logits are a function of such a product alone.
Tensor chunked(const Tensor& logits, const Tensor& ids, int64_t fewest) {
  std::vector<const Node*> maps;
  const Node* node = &logits.node();
  for (; node->op == &mapOp && node->inputs.size() == 1; node = &node->inputs[0].node()) {
    if (!node->attrs.expr("body").positions.empty()) return {};
    maps.push_back(node);
  }
  const int64_t classes = logits.size(-1);
  if (node->op != &matmulOp || node->types[0].shape != logits.shape()) return {};
  const int64_t width = node->inputs[0].size(-1);
  if (node->inputs[1].count() != width * classes) return {};
  // Each chunk passes over the table's gradient, which should be little beside its logits.
  const auto most = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(4 * width, fewest / classes)));
  const int64_t rows = ids.count();
  if (logits.count() < fewest) return {};

  const auto at = [](const Node& node, const auto& make) {
    const SiteScope scope(node.site);
    return make();
  };
  Tensors inputs = at(*node, [&] {
    return Tensors{reshape(node->inputs[0], {rows, width}),
                   transpose(reshape(node->inputs[1], {width, classes}))};
  });
  const int64_t chunks = divideUp(rows, most);
  const int64_t size = std::min(most, roundUp(divideUp(rows, chunks), 128));
  for (int64_t start = 0, stop = 0; start < rows; start = stop) {
    stop = std::min(start + size, rows);
    const Tensor product = at(*node, [&] {
      return makeNode(matmulOp, {slice(inputs[0], 0, start, stop), transpose(inputs[1])}, {},
                      {{node->types[0].dtype, {stop - start, classes}}})[0];
    });
    Tensor scores = product;
    for (const Node* map : maps | std::views::reverse) {
      scores = at(*map, [&] {
        return makeNode(mapOp, {scores}, map->attrs, {{map->types[0].dtype, product.shape()}})[0];
      });
    }
    inputs.insert(inputs.end(),
                  {product, classEntropy(scores, slice(reshape(ids, {rows, 1}), 0, start, stop))});
  }
  return reshape(apply(chunkedOp, inputs)[0], ids.shape());
}

}  // namespace

const Op classEntropyOp{
    .name = "class_entropy",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const Tensor& logits = in[0];
      const Tensor& ids = in[1];
      if (logits.rank() == 0 || !isFloat(logits.dtype()) || isFloat(ids.dtype()) ||
          ids.shape() != logits.shape().with(-1, 1))
        throw InputError("the logits are {} but the ids are {}", toString(logits.type()),
                         toString(ids.type()));
      const Tensor largest = max(logits, {-1});
      const Tensor total =
          sum(map([](Scalar x, Scalar largest) { return exp(x - largest); }, logits, largest), {-1});
      // As a sum it joins the loop over the row, where a gather would need the logits stored.
      const auto pick = [&](Scalar x, Scalar id) { return select(isClass(id, logits.size(-1)), x, 0); };
      const Tensor chosen = sum(mapAs({largest.dtype(), logits.shape()}, pick, logits, ids), {-1});
      const auto term = [](Scalar id, Scalar chosen, Scalar largest, Scalar total) {
        return select(id < 0, 0, (largest - chosen) + log(total));
      };
      return {mapAs(largest.type(), term, ids, chosen, largest, total),
              map([](Scalar largest, Scalar total) { return largest + log(total); }, largest, total)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      if (b.upstream[1]) return {};
      const auto formula = [&](Scalar x, Scalar id, Scalar logTotal, Scalar g) {
        const Scalar share = exp(x - logTotal);
        return select(id < 0, 0, g * select(isClass(id, b.inputs[0].size(-1)), share - 1, share));
      };
      return {mapAs(b.inputs[0].type(), formula, b.inputs[0], b.inputs[1], b.outputs[1], b.upstream[0])};
    },
};

Tensor oneHot(const Tensor& ids, int64_t classes, DType dtype) {
  return apply(oneHotOp, {ids}, {{"classes", classes}, {"dtype", static_cast<int64_t>(dtype)}})[0];
}

Tensor idsBehind(const Tensor& rows) {
  return rows.node().op == &oneHotOp ? rows.node().inputs[0] : Tensor();
}
Tensor classEntropy(const Tensor& logits, const Tensor& ids) {
  return apply(classEntropyOp, {logits, ids})[0];
}

Tensor classifyInChunks(const Tensor& value, int64_t fewest) {
  // Only what follows a change is made anew: the caller may hold the rest.
  std::map<std::pair<uint64_t, int>, Tensor> changed;
  for (const Tensor& first : sortedNodes({value})) {
    const Node& node = first.node();
    const SiteScope scope(node.site);
    Tensors inputs = node.inputs;
    for (Tensor& input : inputs) input = changed.contains(input.id()) ? changed[input.id()] : input;
    if (const Tensor losses = node.op == &classEntropyOp ? chunked(inputs[0], inputs[1], fewest) : Tensor()) {
      changed[first.id()] = losses;
    } else if (!std::ranges::equal(inputs, node.inputs, {}, &Tensor::id, &Tensor::id)) {
      for (const Tensor& output : makeNode(*node.op, inputs, node.attrs, node.types))
        changed[first.sibling(output.index()).id()] = output;
    }
  }
  return changed.contains(value.id()) ? changed[value.id()] : value;
}

}  // namespace trestle
