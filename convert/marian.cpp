#include "convert/marian.h"

#include <fmt/format.h>

#include "convert/adapters.h"
#include "convert/twin.h"
#include "formats/ini.h"
#include "layers/translation.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

constexpr const char* writable = "of translation models, only Marian can be written in this format";

/// The names that may hold each half's table. The first is the one that is written.
std::vector<std::string> tableNames(const Marian& marian, bool ofDecoder) {
  if (marian.shared)
    return {"model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"};
  if (ofDecoder) return {"model.decoder.embed_tokens", "lm_head"};
  return {"model.encoder.embed_tokens"};
}

void keepOneCopy(StoredTensors& tensors, const std::vector<std::string>& names) {
  for (const std::string& name : std::span(names).subspan(1)) {
    auto copy = tensors.extract(name + ".weight");
    if (copy.empty()) continue;
    const std::span bytes = copy.mapped().bytes;
    const auto [table, isOnlyCopy] = tensors.try_emplace(names[0] + ".weight", copy.mapped());
    if (!isOnlyCopy && !sameBytes(table->second.bytes, bytes))
      throw InputError("the configuration ties {} to {}, but they differ", copy.key(), table->first);
  }
}

/// `transformers` would use the file's table, so it must be the one that positional_encoding computes.
void dropPositions(StoredTensors& tensors, const std::string& name, const Marian& marian) {
  const auto entry = tensors.extract(name);
  if (entry.empty()) return;
  const StoredTensor& table = entry.mapped();
  bool fits = table.shape == Dims{marian.positions, marian.width};
  const std::vector<float> values = fits ? table.decode().toVector() : std::vector<float>();
  const int64_t half = (marian.width + 1) / 2;
  for (int64_t column = 0; fits && column < marian.width; ++column) {
    const double pace =
        std::pow(1e4, -2 * static_cast<double>(column % half) / static_cast<double>(marian.width));
    for (int64_t place = 0; fits && place < marian.positions; ++place) {
      const double angle = static_cast<double>(place) * pace;
      const double expected = column < half ? std::sin(angle) : std::cos(angle);
      fits = std::abs(values[(place * marian.width) + column] - expected) < 0.005;  // As bf16 rounds.
    }
  }
  if (!fits) throw InputError("the tensor {} is not the table of sines and cosines that Marian has", name);
}

}  // namespace

Description describe(const Marian& marian, const Origin& origin, const std::vector<std::string>& overrides) {
  const Marian& m = marian;
  Description sections;
  const auto add = [&](const std::string& name, const std::string& settings) {
    sections.push_back({name, parseSettings({settings}, origin), origin});
  };
  const auto addStart = [&](const std::string& input, const Marian::Half& half, const char* more) {
    add(input + "_tokens", fmt::format("type = embedding | in_dim = {} | out_dim = {} | scale = {}{}",
                                       half.tokens, m.width, m.scaled ? std::sqrt(m.width) : 1.0, more));
    add(input + "_positions",
        fmt::format("type = positional_encoding | pairing = halves | max_timestep = {}", m.positions));
  };
  // A layer, its sum with its input, and the norm of that.
  const auto addPart = [&](const std::string& name, const std::string& input, const std::string& settings) {
    add(name, settings);
    add(name + "_sum", fmt::format("type = addition | input_layers = {}, {}", input, name));
    add(name + "_norm", "type = layer_normalization | axis = 3 | epsilon = 0.00001");
  };
  const auto attention = [](const Marian::Half& half, const char* more) {
    return fmt::format("type = transformer_attention | num_heads = {}{}", half.heads, more);
  };
  const auto mlp = [&](const Marian::Half& half) {
    return fmt::format("type = feed_forward | unit = {} | hidden_activation = {}", half.hiddenWidth,
                       m.activation);
  };

  add("model", "input_layers = source, target");
  add("optimizer", "type = adamw | learning_rate = 0.00002");
  add("source", fmt::format("type = translation_source | input_shape = {0} | max_tokens = {0} | pad_id = {1}",
                            m.positions, m.padId));
  addStart("source", m.encoder, "");
  add("encoder", fmt::format("repeat = {}", m.encoder.blocks));
  addPart(
      "encoder/attention", "encoder",
      attention(m.encoder, " | causal = false | extra_inputs = lengths | input_layers = encoder, source(1)"));
  addPart("encoder/mlp", "encoder/attention_norm", mlp(m.encoder));

  const Marian::Search& s = m.search;
  add("target",
      fmt::format(
          "type = translation_target | input_shape = {} | max_tokens = {} | start_id = {} | end_id = {} | "
          "beams = {} | length_penalty = {} | early_stopping = {} | renormalize = {} | force_end = {}{}{}",
          m.positions, s.maxTokens, s.startId, s.endId, s.beams, s.lengthPenalty, s.earlyStopping,
          s.renormalize, s.forceEnd,
          s.bannedIds.empty() ? "" : " | banned_ids = ", fmt::join(s.bannedIds, ", ")));
  addStart("target", m.decoder, m.shared ? " | shared_from = source_tokens" : "");
  add("decoder", fmt::format("repeat = {}", m.decoder.blocks));
  addPart("decoder/attention", "decoder", attention(m.decoder, ""));
  addPart(
      "decoder/cross", "decoder/attention_norm",
      attention(
          m.decoder,
          " | extra_inputs = memory, lengths | input_layers = decoder/attention_norm, encoder, source(1)"));
  addPart("decoder/mlp", "decoder/cross_norm", mlp(m.decoder));
  add("head", fmt::format("type = token_head | unit = {} | biased = true | shared_from = {}_tokens",
                          m.decoder.tokens, m.shared ? "source" : "target"));
  add("loss", fmt::format("type = cross_tokens | ignore_id = {}", m.padId));
  return withOverrides(std::move(sections), overrides);
}

std::vector<WeightLayout> layoutOf(const Marian& marian) {
  const int64_t width = marian.width;
  LayoutBuilder builder(width, true, true);
  builder.table("source_tokens", tableNames(marian, false)[0], marian.encoder.tokens);
  if (!marian.shared) builder.table("target_tokens", tableNames(marian, true)[0], marian.decoder.tokens);
  for (const bool isDecoder : {false, true}) {
    const Marian::Half& half = isDecoder ? marian.decoder : marian.encoder;
    const char* name = isDecoder ? "decoder" : "encoder";
    for (int64_t block = 0; block < half.blocks; ++block) {
      const std::string ours = fmt::format("{}/{}/", name, block);
      const std::string theirs = fmt::format("model.{}.layers.{}.", name, block);
      const auto square = [&](const char* part) { return std::pair(theirs + part, width); };
      builder.dense(ours + "attention:qkv", width,
                    {square("self_attn.q_proj"), square("self_attn.k_proj"), square("self_attn.v_proj")},
                    true);
      builder.dense(ours + "attention:output", width, {square("self_attn.out_proj")}, true);
      builder.norm(ours + "attention_norm", theirs + "self_attn_layer_norm");
      builder.dense(ours + "mlp:up", width, {{theirs + "fc1", half.hiddenWidth}}, true);
      builder.dense(ours + "mlp:down", half.hiddenWidth, {square("fc2")}, true);
      builder.norm(ours + "mlp_norm", theirs + "final_layer_norm");
      if (!isDecoder) continue;
      builder.dense(ours + "cross:query", width, {square("encoder_attn.q_proj")}, true);
      builder.dense(ours + "cross:key", width, {square("encoder_attn.k_proj")}, true);
      builder.dense(ours + "cross:value", width, {square("encoder_attn.v_proj")}, true);
      builder.dense(ours + "cross:output", width, {square("encoder_attn.out_proj")}, true);
      builder.norm(ours + "cross_norm", theirs + "encoder_attn_layer_norm");
    }
  }
  // A head that shares a table keeps its bias with that, too.
  const int64_t tokens = marian.decoder.tokens;
  builder.weights.push_back({.name = marian.shared ? "source_tokens:bias" : "target_tokens:bias",
                             .rows = 1,
                             .columns = tokens,
                             .pieces = {{"final_logits_bias", {1, tokens}, 0, tokens}}});
  return std::move(builder.weights);
}

void dropRedundant(StoredTensors& tensors, const Marian& marian) {
  keepOneCopy(tensors, tableNames(marian, true));
  dropPositions(tensors, "model.encoder.embed_positions.weight", marian);
  dropPositions(tensors, "model.decoder.embed_positions.weight", marian);
}

Marian guessMarian(Model& model) {
  const Network& network = model.runner().network;
  const auto* source = findInput<TranslationSource>(model.layers());
  const auto* target = findInput<TranslationTarget>(model.layers());
  if (source == nullptr || network.inputFields().size() != 2 || network.resultShapes().size() != 1)
    throw InputError("the model must have a source, a target and one output; {}", writable);
  // The encoder's layers are taken to come first.
  const auto all = [&](std::string_view type) {
    std::vector<const Layer*> found;
    for (const auto& layer : model.layers()) {
      if (layer->getType() == type) found.push_back(layer.get());
    }
    if (found.empty()) throw InputError("the model has no {} layer; {}", type, writable);
    return found;
  };
  const auto tables = all("embedding");
  const auto attentions = all("transformer_attention");
  const auto mlps = all("feed_forward");

  Marian m{.width = sizeOf(*tables[0], "out_dim"),
           .positions = sizeOf(*all("positional_encoding")[0], "max_timestep", source->inputShape->at(0)[2]),
           .padId = *source->padId,
           .activation = toLower(mlps[0]->getProperty("hidden_activation")),
           .scaled = valueOf(*tables[0], "scale", kinds::number()) != 1,
           .shared = tables.back()->sharedFrom.has()};
  const int64_t crossings = std::ssize(attentions) - std::ssize(mlps);
  if (crossings < 1 || crossings >= std::ssize(mlps))
    throw InputError("the model has no encoder or no decoder; {}", writable);
  m.encoder = {sizeOf(*tables[0], "in_dim"), std::ssize(mlps) - crossings,
               sizeOf(*attentions[0], "num_heads"), sizeOf(*mlps[0], "unit", 4 * m.width)};
  m.decoder = {sizeOf(*tables.back(), "in_dim"), crossings, sizeOf(*attentions.back(), "num_heads"),
               sizeOf(*mlps.back(), "unit", 4 * m.width)};
  m.search = {*target->startId,
              *target->endId,
              target->maxTokens.valueOr(target->inputShape->at(0)[2]),
              *target->beams,
              *target->lengthPenalty,
              *target->earlyStopping,
              target->bannedIds.valueOr({}),
              *target->renormalize,
              *target->forceEnd};
  return m;
}

std::map<std::string, std::string> matchWeights(const Marian& marian, Model& model) {
  // The twin is traced with the model's shapes, which its inputs must then declare.
  std::vector<std::string> shapes;
  for (const Field& input : model.runner().network.inputFields())
    shapes.push_back(fmt::format("{}.input_shape={}", shapes.empty() ? "source" : "target", input.shape[2]));
  return matchTwin(model, describe(marian, {}, shapes), "Marian", writable);
}

}  // namespace trestle
