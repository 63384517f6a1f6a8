#include "graph/ops/attention.h"
#include "graph/ops/norm.h"
#include "graph/ops/rotary_scaling.h"
#include "graph/ops/shape.h"
#include "layers/decoding.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class TransformerAttention final : public AdaptableLayer {
  Property<int64_t> heads_{this, "num_heads", "1", "Heads take consecutive blocks of columns.",
                           kinds::integer(1, INT32_MAX)};
  Property<int64_t> groups_{
      this, "num_kv_heads", unset,
      "Heads of keys and values, each shared by consecutive heads; by default num_heads.",
      kinds::integer(1, INT32_MAX)};
  Property<int64_t> width_{this, "head_dim", unset, "By default W over num_heads.",
                           kinds::integer(1, INT32_MAX)};
  Property<bool> causal_{this, "causal", unset,
                         "A row sees no later one. By default so, unless there is a memory.",
                         kinds::boolean()};
  Property<int64_t> window_{this, "window", "0",
                            "A row sees only those fewer than this many places away; 0 is no limit.",
                            kinds::integer(0)};
  Property<std::string> rotary_{
      this, "rotary", "none",
      "Rotates queries and keys, pairing adjacent columns or those half a head apart.",
      kinds::oneOf({"none", "adjacent", "halves"})};
  Property<double> rotaryBase_{this, "rotary_base", "10000",
                               "Pair i of row t turns by t / base^(2i / head_dim).", kinds::number(1)};
  Property<std::vector<double>> rotaryScaling_{
      this, "rotary_scaling", unset,
      "Llama 3's FACTOR, FEW, MANY, CONTEXT: pairs with under FEW turns in CONTEXT rows turn FACTOR times "
      "slower, and those with over MANY as before.",
      kinds::listOf(kinds::number(0, kinds::unbounded, kinds::Ends::high))};
  Property<bool> qkNorm_{this, "qk_norm", "false",
                         "Divides each head's query and key by its root mean square.", kinds::boolean()};
  Property<bool> joined_{this, "joined_weights", "true",
                         "One matrix gives queries, keys and values. Muon does better with three.",
                         kinds::boolean()};
  Property<std::vector<std::string>> extras_{
      this, "extra_inputs", unset,
      "What the inputs after the first are. `memory` gives the keys and values. `lengths` hides the padding. "
      "`values` is output 1 of an earlier layer, mixed in with a trained share.",
      kinds::listOf(kinds::oneOf({"memory", "lengths", "values"}))};
  Property<double> outputStd_{this, "output_std", unset, "weight_std for the last matrix alone.",
                              kinds::number(0)};
  Property<bool> outputBias_{this, "output_bias", "true",
                             "False leaves out the last bias alone, as in Qwen 2.", kinds::boolean()};

  Arity inputCount() const override {
    const size_t count = 1 + (extras_.has() ? extras_->size() : 0);
    return {count, count};
  }

  Tensor extra(const Tensors& inputs, const std::string& role) const {
    if (!extras_.has()) return {};
    if (std::ranges::count(*extras_, role) > 1) throw extras_.error("names " + role + " twice");
    const auto found = std::ranges::find(*extras_, role);
    return found == extras_->end() ? Tensor() : inputs[1 + (found - extras_->begin())];
  }

  /// Queries, keys and values, each B:1:T:width.
  Tensors projections(Pass& pass, const Tensor& x, const Tensor& memory, int64_t queryWidth,
                      int64_t keyWidth) const {
    if (*joined_ && !memory)
      return split(dense(pass, "qkv", x, queryWidth + (2 * keyWidth)), {queryWidth, keyWidth, keyWidth}, 3);
    const Tensor& source = memory ? memory : x;
    return {dense(pass, "query", x, queryWidth), dense(pass, "key", source, keyWidth),
            dense(pass, "value", source, keyWidth)};
  }

  RotaryScaling scaling() const {
    if (!rotaryScaling_.has()) return {};
    const std::vector<double>& given = *rotaryScaling_;
    if (given.size() != 4 || given[1] >= given[2])
      throw rotaryScaling_.error("give FACTOR, FEW, MANY, CONTEXT, with FEW under MANY, as in 8, 1, 4, 8192");
    return {given[0], given[1], given[2], given[3]};
  }

  /// B:1:T:width -> B:heads:T:head_dim.
  Tensor perHead(const Tensor& x, int64_t width, bool isValue, const Tensor& places) const {
    Tensor y = reshape(x, {x.size(0), x.size(2), x.size(3) / width, width});
    const std::optional<double> epsilon = *qkNorm_ ? std::optional(1e-6) : std::nullopt;
    if (!isValue && *rotary_ != "none") {
      y = rotate(y, 1, *rotary_ == "halves" ? Pairing::halves : Pairing::adjacent, *rotaryBase_, places,
                 epsilon, scaling());
    } else if (!isValue && epsilon) {
      y = rmsNorm(y, full({DType::f32, {width}}, 1), *epsilon);
    }
    return transpose(y, 1, 2);
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Tensor memory = extra(inputs, "memory");
    for (const Tensor& rows : {x, memory ? memory : x}) {
      if (rows.size(1) != 1)
        throw InputError("needs a row for each position, 1:T:W, not {}", sampleText(rows));
    }
    if (!width_.has() && x.size(3) % *heads_ != 0)
      throw heads_.error(fmt::format("it must divide W, {}, unless head_dim is set", x.size(3)));
    const int64_t groups = groups_.valueOr(*heads_);
    if (*heads_ % groups != 0) throw groups_.error("it must divide num_heads");
    const int64_t width = width_.valueOr(x.size(3) / *heads_);
    if (*rotary_ != "none" && width % 2 != 0)
      throw rotary_.error(fmt::format("it turns pairs of columns, so head_dim must be even, not {}", width));
    const Tensors parts = projections(pass, x, memory, Dims{*heads_, width}.count(), groups * width);

    Tensor values = parts[2];
    if (const Tensor earlier = extra(inputs, "values")) {
      if (earlier.shape() != values.shape())
        throw InputError("has values of {}, and cannot mix in {}", sampleText(values), sampleText(earlier));
      const Tensor share = pass.weight({.name = "value_share",
                                        .shape = {1, 1, 1, 1},
                                        .initializer = "ones",
                                        .frozen = isAdapted(),
                                        .scale = 0.5});
      values = mapAs(
          values.type(),
          [](Scalar own, Scalar earlier, Scalar share) { return own + share * (earlier - own); }, values,
          earlier, share);
    }
    Tensor lengths = extra(inputs, "lengths");
    if (lengths) lengths = pass.ids(lengths, values.size(2) + 1);
    const Attending how{1 / std::sqrt(static_cast<double>(width)), causal_.valueOr(!memory), *window_};
    Decoding* const decoding = how.causal && !memory && !lengths ? pass.decoding() : nullptr;
    const Tensor places = decoding != nullptr ? decoding->places : Tensor();
    const Tensor query = perHead(parts[0], width, false, places);
    const Tensor key = perHead(parts[1], width, false, places);
    const Tensor value = perHead(values, width, true, places);
    const Tensor y = decoding != nullptr ? decoding->attend(query, key, value, how)
                                         : attention(query, key, value, how, lengths);
    const Tensor joined = reshape(transpose(y, 1, 2), parts[0].shape());
    return {dense(pass, "output", joined, x.size(3), outputStd_, *outputBias_), parts[2]};
  }
};

const bool registered =
    layerTypes().add<TransformerAttention>("transformer_attention",
                                           "The attention of a transformer block, with its four projections: "
                                           "1:T:W gives 1:T:W. Output 1 is its values.");

}  // namespace
}  // namespace trestle
