#include "graph/ops/attention.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "layers/dropout.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

void checkOneValuePerKey(const Tensor& key, const Tensor& value) {
  if (key.size(2) != value.size(2))
    throw InputError("needs a row of the value for each row of the key, not {} and {}", sampleText(value),
                     sampleText(key));
}

class Attention final : public Layer {
  Property<bool> scaled_{this, "scaled_dot_product", "false", "Divides the scores by the root of W.",
                         kinds::boolean()};
  Property<bool> causal_{this, "causal_mask", "false", "A query sees no later key.", kinds::boolean()};

  Arity inputCount() const override { return {2, 3}; }

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& query = inputs[0];
    const Tensor& key = inputs.back();
    checkOneValuePerKey(key, inputs[1]);
    if (query.size(3) != key.size(3))
      throw InputError("needs the query and the key equally wide, not {} and {}", sampleText(query),
                       sampleText(key));
    if (*causal_ && query.size(2) != key.size(2))
      throw causal_.error(fmt::format("there are {} queries but {} keys", query.size(2), key.size(2)));
    const double scale = *scaled_ ? 1 / std::sqrt(static_cast<double>(query.size(3))) : 1;
    if (key.size(1) == query.size(1) && inputs[1].size(1) == query.size(1))
      return {attention(query, key, inputs[1], {.scale = scale, .causal = *causal_})};
    const auto score = [&](Scalar product) {
      return *causal_ ? select(indexAlong(-1) > indexAlong(-2), -HUGE_VAL, product * scale) : product * scale;
    };
    return {matmul(softmax(map(score, matmul(query, transpose(key)))), inputs[1])};
  }
};

class MultiHeadAttention final : public WeightedLayer {
  Property<int64_t> heads_{this, "num_heads", "1", "Heads take consecutive blocks of columns.",
                           kinds::integer(1, INT32_MAX)};
  Property<int64_t> keyWidth_{this, "projected_key_dim", unset,
                              "For each head; by default the query's W over num_heads.",
                              kinds::integer(1, INT32_MAX)};
  Property<int64_t> valueWidth_{this, "projected_value_dim", unset,
                                "For each head; by default projected_key_dim.", kinds::integer(1, INT32_MAX)};
  Property<int64_t> outputWidth_{this, "output_shape", unset, "W of the output; by default the query's.",
                                 kinds::integer(1)};
  Property<double> dropoutRate_{this, "dropout_rate", "0", "On the attention weights, in training.",
                                kinds::number(0, 1)};
  Property<std::string> returned_{this, "return_attention_weight", "none",
                                  "Gives the weights as output 1, before or after dropout.",
                                  kinds::oneOf({"none", "before", "after"})};
  Property<bool> averaged_{this, "average_attention_weight", "true", "Averages those over the heads.",
                           kinds::boolean()};

  Arity inputCount() const override { return {3, 4}; }

  /// B:1:T:W -> B:heads:T:width.
  Tensor perHead(Pass& pass, const std::string& role, const Tensor& x, int64_t width) const {
    if (x.size(1) != 1) throw InputError("needs its {} as 1:T:W, not {}", role, sampleText(x));
    return permute(reshape(dense(pass, role, x, *heads_ * width), {x.size(0), x.size(2), *heads_, width}),
                   {0, 2, 1, 3});
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Dims& shape = inputs[0].shape();
    checkOneValuePerKey(inputs[1], inputs[2]);
    if (!keyWidth_.has() && shape[3] % *heads_ != 0)
      throw heads_.error(
          fmt::format("it must divide the query's W, {}, unless projected_key_dim is set", shape[3]));
    const int64_t keyWidth = keyWidth_.valueOr(shape[3] / *heads_);
    const Tensor query = perHead(pass, "query", inputs[0], keyWidth);
    const Tensor key = perHead(pass, "key", inputs[1], keyWidth);
    const Tensor value = perHead(pass, "value", inputs[2], valueWidth_.valueOr(keyWidth));

    const double scale = 1 / std::sqrt(static_cast<double>(keyWidth));
    const auto output = [&](const Tensor& heads) {
      const Tensor joined = reshape(permute(heads, {0, 2, 1, 3}), shape.with(3, *heads_ * value.size(3)));
      return dense(pass, "output", joined, outputWidth_.valueOr(shape[3]));
    };
    if (inputs.size() == 3 && *returned_ == "none" && !dropsOut(pass, *dropoutRate_))
      return {output(attention(query, key, value, {.scale = scale}))};

    // These need the whole matrix of weights.
    Tensor scores = matmul(query, transpose(key)) * scale;
    // In f32: in bf16 the usual mask, the lowest float, would round to minus infinity.
    if (inputs.size() == 4)
      scores = mapAs({computeType(scores.dtype()), scores.shape()}, std::plus(), scores, inputs[3]);
    const Tensor before = softmax(scores);
    const Tensor after = dropout(pass, before, *dropoutRate_);
    Tensors outputs{output(matmul(after, value))};
    const Tensor& weights = *returned_ == "before" ? before : after;
    if (*returned_ != "none") outputs.push_back(*averaged_ ? mean(weights, {1}) : weights);
    return outputs;
  }
};

class MixtureAttention final : public WeightedLayer {
  Property<int64_t> unit_{this, "unit", required, "Width of the hidden layer.", kinds::integer(1)};
  Property<int64_t> components_{this, "mol_k", required, "How many logistic distributions.",
                                kinds::integer(1)};

  Arity inputCount() const override { return {3, 4}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& query = inputs[0];
    const Tensor& value = inputs[1];
    const int64_t k = *components_;
    if (query.size(1) * query.size(2) * value.size(1) != 1 || inputs[2].shape() != query.shape().with(3, k)) {
      throw InputError("needs a query of 1:1:D, a value of 1:T:D and a state of 1:1:{}, not {}, {} and {}", k,
                       sampleText(query), sampleText(value), sampleText(inputs[2]));
    }
    const Tensor product = matmul(query, weight(pass, "fc_w", {1, 1, query.size(3), *unit_}));
    const Tensor hidden = map(tanh, plus(product, pass.weight(biasSpec("fc_bias", {1, 1, 1, *unit_}))));
    const Tensor parts =
        cast(matmul(hidden, weight(pass, "fc_proj_w", {1, 1, *unit_, 3 * k})), computeType(hidden.dtype()));
    const Tensor centre =
        map([](Scalar state, Scalar step) { return state + exp(step); }, inputs[2], slice(parts, 3, 0, k));

    // B:1:T:K, with rows counted from 1.
    const auto mass = [](Scalar centre, Scalar logScale, Scalar share) {
      const Scalar scale = exp(logScale) + 1e-8;
      return share * (sigmoid((indexAlong(-2) + 1.5 - centre) / scale) -
                      sigmoid((indexAlong(-2) + 0.5 - centre) / scale));
    };
    Tensor scores = sum(mapAs({parts.dtype(), value.shape().with(3, k)}, mass, centre,
                              slice(parts, 3, k, 2 * k), softmax(slice(parts, 3, 2 * k, 3 * k))),
                        {3});
    if (inputs.size() == 4)
      scores = mapAs(
          scores.type(),
          [](Scalar score, Scalar length) { return select(indexAlong(-2) < length, score, 0); }, scores,
          pass.ids(inputs[3], value.size(2) + 1));
    return {matmul(transpose(scores), value), centre};
  }
};

const bool registered =
    layerTypes().add<Attention>("attention",
                                "softmax(query times key transposed) times value. Inputs: query, value, and "
                                "a key if that is not the value.") &&
    layerTypes().add<MultiHeadAttention>("multi_head_attention",
                                         "Inputs: query, key, value, and perhaps a mask that is added to the "
                                         "scores, num_heads:queries:keys.") &&
    layerTypes().add<MixtureAttention>(
        "mol_attention",
        "Attention by a mixture of logistics that only moves forward. Inputs: query, value, state, and "
        "perhaps a length. Output 1 is the new state.");

}  // namespace
}  // namespace trestle
