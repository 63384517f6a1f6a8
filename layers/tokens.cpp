// The two ends of a language model.
#include "graph/ops/classes.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "layers/decoding.h"
#include "layers/loss.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class PositionEmbedding final : public WeightedLayer {
  Property<int64_t> longest_{this, "max_timestep", unset, "How many rows it has a vector for; by default H.",
                             kinds::integer(1)};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Decoding* decoding = pass.decoding();
    const int64_t rows = decoding != nullptr ? decoding->context : x.size(2);
    if (rows > longest_.valueOr(rows)) throw longest_.error(fmt::format("the input has {} rows", rows));
    const Tensor table = weight(pass, "embedding", {1, 1, longest_.valueOr(rows), x.size(3)});
    if (decoding == nullptr) return {x + slice(table, 2, 0, rows)};
    return {x + reshape(gather(table, reshape(decoding->places, {-1}), 2), x.shape().with(1, 1))};
  }
};

class TokenHead final : public WeightedLayer {
  Property<int64_t> unit_{this, "unit", required, "How many tokens there are.", kinds::integer(1)};
  Property<double> softCap_{this, "soft_cap", "0", "Each score s becomes cap * tanh(s / cap); 0 is off.",
                            kinds::number(0)};
  Property<bool> biased_{this, "biased", "false", "Adds a trained number to each token's score.",
                         kinds::boolean()};

  bool sharesWith(const Layer& owner) const override {
    return Layer::sharesWith(owner) || owner.getType() == "embedding";
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    // A cast of the weight itself is kept from step to step, and one of a view is not.
    const Tensor table = castForProduct(weight(pass, "embedding", {1, 1, *unit_, x.size(3)}));
    const Tensor products = matmul(x, transpose(table));
    const Tensor scores = *biased_ ? addBias(pass, products, {1, 1, 1, *unit_}) : products;
    if (*softCap_ == 0) return {scores};
    return {map([&](Scalar score) { return *softCap_ * tanh(score * (1 / *softCap_)); }, scores)};
  }
};

class CrossTokens final : public Loss {
  Property<int64_t> ignored_{
      this, "ignore_id", unset,
      "A class whose rows do not count, such as padding. Those with a negative id never do.",
      kinds::integer(0, INT32_MAX)};

  std::string link() const override { return "softmax"; }
  bool countsRows() const override { return true; }

  Scalar counts(Scalar id) const {
    return (id >= 0) * (1 - equal(id, static_cast<double>(ignored_.valueOr(-1))));
  }

  /// For a label that is not ids: without its share of the ignored class.
  Tensor targets(const Tensor& label) const {
    return map([&](Scalar share) { return share * counts(indexAlong(-1)); }, label);
  }

  Tensor rowWeights(const Tensor& label) const override {
    const Tensor ids = idsBehind(label);
    return ids ? mapAs(
                     {label.dtype(), ids.shape()}, [&](Scalar id) { return counts(id); }, ids)
               : sum(targets(label), {3});
  }

  Tensor loss(const Tensor& x, const Tensor& label) const override {
    const Tensor ids = idsBehind(label);
    const Tensor terms =
        ids ? classEntropy(x, mapAs(
                                  {DType::i64, ids.shape()},
                                  [&](Scalar id) { return select(counts(id), id, -1); }, ids))
            : crossEntropy(x, targets(label));
    return map([](Scalar total, Scalar rows) { return total / select(rows > 0, rows, 1); }, sumAll(terms),
               sumAll(rowWeights(label)));
  }
};

const bool registered =
    layerTypes().add<PositionEmbedding>("position_embedding",
                                        "Adds a trained vector to each row, by its place along H.") &&
    layerTypes().add<TokenHead>(
        "token_head",
        "A score for each token, from a table like an embedding's. `shared_from` can tie it to one.") &&
    layerTypes().add<CrossTokens>("cross_tokens",
                                  "Loss: a softmax over W, and the cross-entropy averaged over the rows that "
                                  "count, however they are batched.");

}  // namespace
}  // namespace trestle
