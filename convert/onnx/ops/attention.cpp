// Attention, and rotary embeddings.
#include "graph/ops/attention.h"

#include "convert/onnx/ops/ops.h"
#include "graph/ops/biased_attention.h"
#include "layers/layer.h"

namespace trestle::onnx {
namespace {

Tensor withRank4(const Tensor& x) {
  return reshape(
      x, Dims::filled(4 - static_cast<int>(checkRange("a mask's rank", x.rank(), 0, 4)), 1) + x.shape());
}

/// [B, S, heads * D] as [B, heads, S, D].
Tensor byHeads(const Tensor& x, int64_t heads) {
  if (x.rank() != 3) throw InputError("it needs 3 or 4 axes, not {}", toString(x.type()));
  return permute(reshape(x, {x.size(0), x.size(1), checkRange("the number of heads", heads, 1), -1}),
                 {0, 2, 1, 3});
}

Tensor withHeadsJoined(const Tensor& x) {
  return reshape(permute(x, {0, 2, 1, 3}), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

/// Whether a fixed bias changes nothing, or just hides later keys; nothing if it is neither.
std::optional<bool> isCausal(Importer& importer, const Tensor& bias, int64_t queries, int64_t keys) {
  constexpr int64_t mostChecked = int64_t{1} << 24;
  constexpr float hidden = -1e4F;  // The mildest that is in use.
  if (bias.count() > mostChecked || !importer.isFixed(bias)) return std::nullopt;
  const std::vector<float> values = importer.valuesOf(bias).array().toVector();
  if (std::ranges::count(values, 0.0F) == bias.count()) return false;
  if (bias.size(2) != queries || bias.size(3) != keys || queries > keys) return std::nullopt;
  for (int64_t i = 0; i < bias.count(); ++i) {
    const bool later = (i % keys) - (i / keys % queries) > keys - queries;
    if (later ? !(values[i] <= hidden) : values[i] != 0) return std::nullopt;
  }
  return true;
}

/// The one row that x repeats for every query, if the ops that made it show that it does.
Tensor sharedRow(const Tensor& x, int depth = 0) {
  if (x.rank() < 2 || x.size(-2) == 1) return x;
  const Node& node = x.node();
  constexpr int deepest = 6;
  if (node.op == nullptr || depth > deepest) return {};
  const TensorType type{x.dtype(), x.shape().with(-2, 1)};
  if (node.op->name == "expand") {
    const Tensor row = sharedRow(node.inputs[0], depth + 1);
    return row ? expand(row, type.shape) : row;
  }
  if (node.op != &mapOp || !node.attrs.expr("body").positions.empty()) return {};
  Tensors rows;
  for (const Tensor& input : node.inputs) {
    if (!rows.emplace_back(sharedRow(input, depth + 1))) return {};
  }
  return makeNode(mapOp, rows, node.attrs, {type})[0];
}

/// What Attention adds to the scores, or no tensor.
Tensor biasOf(const Call& c, int64_t queries, int64_t keys, DType dtype) {
  Tensor bias;
  if (c.has(3)) {
    bias = withRank4(c[3].dtype() == DType::boolean ? where(c[3], full({dtype, {}}, 0), -HUGE_VAL) : c[3]);
    if (bias.size(3) < keys)
      bias = concat({bias, full({dtype, bias.shape().with(3, keys - bias.size(3))}, -HUGE_VAL)}, 3);
  }
  const int64_t left = c.integer("left_window_size", -1);
  const int64_t right = c.flag("is_causal") ? 0 : c.integer("right_window_size", -1);
  if (left < 0 && right < 0 && !c.has(6)) return bias;

  const Tensor lengths =
      c.has(6) ? reshape(c[6], {c[6].count(), 1, 1, 1}) : full({DType::i64, {}}, real(keys));
  const auto hide = [&](Scalar length) {
    const Scalar first = c.has(6) ? length - real(queries) : real(c.has(4) ? c[4].size(2) : 0);
    const Scalar ahead = indexAlong(-1) - indexAlong(-2) - first;
    Scalar seen = indexAlong(-1) < length;
    if (left >= 0) seen = seen & (ahead >= real(-left));
    if (right >= 0) seen = seen & (ahead <= real(right));
    return select(seen, 0, -HUGE_VAL);
  };
  const Tensor hidden =
      mapAs({dtype, {lengths.count(), 1, left < 0 && right < 0 ? 1 : queries, keys}}, hide, lengths);
  return bias ? bias + hidden : hidden;
}

Tensors attend(const Call& c) {
  const bool flat = c[0].rank() != 4;
  const Tensor query = flat ? byHeads(c[0], c.integer("q_num_heads")) : c[0];
  const auto withPast = [&](size_t own) {
    const Tensor x = flat ? byHeads(c[own], c.integer("kv_num_heads")) : c[own];
    if (x.rank() != 4)
      throw InputError("input {} is {}, and needs the query's rank", own, toString(x.type()));
    return c.has(own + 3) ? concat({c[own + 3], x}, 2) : x;
  };
  const Tensor key = withPast(1);
  const Tensor value = withPast(2);
  const double scale = c.real("scale", 1 / std::sqrt(real(query.size(3))));
  const double cap = c.real("softcap", 0);
  const Tensor bias = biasOf(c, query.size(2), key.size(2), computeType(query.dtype()));
  const auto finish = [&](const Tensor& y) { return cast(flat ? withHeadsJoined(y) : y, query.dtype()); };
  if (cap <= 0 && !c.wants(3))
    return {finish(maskedAttention(c.importer, query, key, value, scale, bias)), key, value};

  Tensors stages{groupProduct(query, transpose(key)) * scale};
  stages.push_back(cap > 0 ? tanh(stages.back() / cap) * cap : stages.back());
  stages.push_back(bias ? stages.back() + bias : stages.back());
  stages.push_back(attentionWeights(stages.back()));
  const Tensor& shown =
      stages[checkRange("qk_matmul_output_mode", c.integer("qk_matmul_output_mode", 0), 0, 3)];
  return {finish(groupProduct(stages.back(), value)), key, value, cast(shown, query.dtype())};
}

Tensors rotated(const Call& c) {
  const bool flat = c[0].rank() != 4;
  const Tensor x = flat ? byHeads(c[0], c.integer("num_heads")) : c[0];
  const int64_t given = checkRange("rotary_embedding_dim", c.integer("rotary_embedding_dim", 0), 0);
  const int64_t width = given > 0 ? given : x.size(3);
  const auto table = [&](size_t input) {
    return unsqueeze(c.has(3) ? take(c[input], c[3], 0) : c[input], 1);
  };
  const Tensor cosines = table(1);
  const Tensor sines = table(2);
  const bool adjacent = c.flag("interleaved");
  const Tensor a = adjacent ? slice(x, 3, 0, width, 2) : slice(x, 3, 0, width / 2);
  const Tensor b = adjacent ? slice(x, 3, 1, width, 2) : slice(x, 3, width / 2, width);
  Tensor y = reshape(stack({a * cosines - b * sines, a * sines + b * cosines}, adjacent ? 4 : 3),
                     x.shape().with(3, width));
  if (width < x.size(3)) y = concat({y, slice(x, 3, width, x.size(3))}, 3);
  return {flat ? withHeadsJoined(y) : y};
}

}  // namespace

Tensor maskedAttention(Importer& importer, const Tensor& query, const Tensor& key, const Tensor& value,
                       double scale, const Tensor& bias) {
  if (!bias) return attention(query, key, value, {scale});
  const Tensor mask = withRank4(bias);
  if (const std::optional<bool> causal = isCausal(importer, mask, query.size(2), key.size(2)))
    return attention(query, key, value, {scale, *causal});
  const Tensor row = sharedRow(mask);
  return biasedAttention(query, key, value, scale, row ? row : mask,
                         importer.pass != nullptr && importer.pass->training());
}

Rules attentionRules() { return {{"Attention", attend}, {"RotaryEmbedding", rotated, 1}}; }

}  // namespace trestle::onnx
