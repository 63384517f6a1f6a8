#include "convert/hugging_face_json.h"

#include <algorithm>

#include "convert/json_fields.h"

namespace trestle {
namespace {

using namespace config_json;
using Family = Decoder::Family;

/// By Family.
const std::vector<std::string> modelTypes{"gpt2", "llama", "qwen2", "nanochat"};
constexpr std::array classNames{"GPT2LMHeadModel", "LlamaForCausalLM", "Qwen2ForCausalLM",
                                "NanoChatForCausalLM"};

constexpr const char* softCapKey = "final_logit_softcapping";
/// In the order of Decoder::rotaryScaling.
constexpr std::array scalingKeys{"factor", "low_freq_factor", "high_freq_factor",
                                 "original_max_position_embeddings"};

void readGpt2(const Fields& config, Decoder& d) {
  config.supportOnly("scale_attn_weights", true);
  config.supportOnly("scale_attn_by_inverse_layer_idx", false);
  config.supportOnly("add_cross_attention", false);
  d.context = config.size("n_positions", 1024);
  d.blocks = config.size("n_layer", {}, mostBlocks);
  d.width = config.size("n_embd");
  d.heads = d.keyHeads = config.size("n_head");
  if (d.width % d.heads != 0) throw config.error("n_head", "it must divide n_embd");
  d.headWidth = d.width / d.heads;
  d.hiddenWidth = config.size("n_inner", 4 * d.width);
  d.activation = readActivation(config, "activation_function", "gelu_new");
  d.epsilon = config.positive("layer_norm_epsilon", 1e-5);
  d.qkvBias = d.outputBias = d.hiddenBias = true;
}

/// From version 5, `transformers` writes rope_parameters in place of rope_theta and rope_scaling.
void readRotary(const Fields& config, Decoder& d) {
  const Fields rope = config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.supportOnly("rope_interleaved", false);
  for (const Fields* fields : {&config, &rope}) fields->supportOnly("partial_rotary_factor", 1);
  d.rotaryBase = rope.positive("rope_theta", config.positive("rope_theta", 10000));
  const std::string key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  if (type == "default") return;
  if (type != "llama3") throw rope.error(key, "only default and llama3 are supported");
  std::array<double, 4>& scaling = d.rotaryScaling.emplace();
  for (size_t i = 0; i < scaling.size(); ++i) scaling.at(i) = rope.positive(scalingKeys.at(i));
}

void readLlamaAndKin(const Fields& config, Decoder& d) {
  const bool isQwen = d.family == Family::qwen2;
  config.supportOnly("use_sliding_window", false);
  for (const json& type : config["layer_types"]) {
    if (type != "full_attention") throw config.error("layer_types", "only full_attention is supported");
  }
  d.context = config.size("max_position_embeddings", isQwen ? 32768 : 2048);
  d.blocks = config.size("num_hidden_layers", {}, mostBlocks);
  d.width = config.size("hidden_size");
  d.heads = config.size("num_attention_heads");
  d.keyHeads = config.size("num_key_value_heads", d.heads);
  if (d.heads % d.keyHeads != 0)
    throw config.error("num_key_value_heads", "it must divide num_attention_heads");
  d.headWidth = config.size("head_dim", d.width / d.heads);
  d.hiddenWidth = config.size("intermediate_size");
  d.activation = readActivation(config, "hidden_act", d.isGated() ? "silu" : "relu2");
  d.epsilon = config.positive("rms_norm_eps", 1e-6);
  d.outputBias = !isQwen && config.flag("attention_bias", false);
  d.qkvBias = isQwen || d.outputBias;
  d.hiddenBias = d.family == Family::llama && config.flag("mlp_bias", false);
  readRotary(config, d);
}

json tokenIds(std::optional<int32_t> bos, const std::vector<int32_t>& endTokens) {
  json ids{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  if (bos) ids["bos_token_id"] = *bos;
  if (!endTokens.empty()) ids["eos_token_id"] = endTokens.size() == 1 ? json(endTokens[0]) : json(endTokens);
  return ids;
}

}  // namespace

Decoder decoderFromConfig(std::string_view text) {
  const json file = parse(text);
  const Fields config(file);
  const auto type = std::ranges::find(modelTypes, config.text("model_type"));
  if (type == modelTypes.end())
    throw config.error("model_type", "the supported architectures are " + join(modelTypes) + ", marian");
  checkIsPlain(config);
  config.supportOnly("is_causal", true);

  Decoder d{.family = static_cast<Family>(type - modelTypes.begin()), .tokens = config.size("vocab_size")};
  d.tied = config.flag("tie_word_embeddings", d.family == Family::gpt2);
  (d.family == Family::gpt2 ? readGpt2 : readLlamaAndKin)(config, d);
  if (d.family == Family::nanochat) {
    config.supportOnly("rms_norm_eps", 1e-6);  // That of qk_norm.
    // Here null means none, and not the default.
    d.softCap = config.positive(softCapKey, file.contains(softCapKey) ? 0 : 15);
  }
  return d;
}

std::string toConfig(const Decoder& decoder, std::optional<int32_t> bos,
                     const std::vector<int32_t>& endTokens) {
  const Decoder& d = decoder;
  const std::string_view activation = theirActivation(d.activation);
  json config = tokenIds(bos, endTokens);
  config["model_type"] = modelTypes.at(static_cast<size_t>(d.family));
  config["architectures"] = json::array({classNames.at(static_cast<size_t>(d.family))});
  config["torch_dtype"] = "float32";
  config["vocab_size"] = d.tokens;
  config["tie_word_embeddings"] = d.tied;
  if (d.family == Family::gpt2) {
    config.update({{"n_positions", d.context},
                   {"n_layer", d.blocks},
                   {"n_embd", d.width},
                   {"n_head", d.heads},
                   {"n_inner", d.hiddenWidth},
                   {"activation_function", activation},
                   {"layer_norm_epsilon", d.epsilon}});
    return toText(config);
  }
  config.update({{"max_position_embeddings", d.context},
                 {"num_hidden_layers", d.blocks},
                 {"hidden_size", d.width},
                 {"num_attention_heads", d.heads},
                 {"num_key_value_heads", d.keyHeads},
                 {"head_dim", d.headWidth},
                 {"intermediate_size", d.hiddenWidth},
                 {"hidden_act", activation},
                 {"rms_norm_eps", d.epsilon},
                 {"rope_theta", d.rotaryBase}});
  if (d.family == Family::llama) config.update({{"attention_bias", d.qkvBias}, {"mlp_bias", d.hiddenBias}});
  if (d.family == Family::nanochat)
    config.update({{"attention_bias", d.qkvBias}, {softCapKey, d.softCap > 0 ? json(d.softCap) : json()}});
  if (d.rotaryScaling) {
    json& scaling = config["rope_scaling"];
    scaling["rope_type"] = "llama3";
    for (size_t i = 0; i < scalingKeys.size(); ++i) scaling[scalingKeys.at(i)] = d.rotaryScaling->at(i);
    scaling[scalingKeys.back()] = std::llround(d.rotaryScaling->back());
  }
  return toText(config);
}

std::vector<int32_t> endTokensIn(std::string_view text) {
  const json file = parse(text);
  const Fields config(file);
  std::vector<int32_t> ids;
  // A number is iterated as a list of one, and null as an empty one.
  for (const json& id : config["eos_token_id"]) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX)
      throw config.error("eos_token_id", "expected an id or a list of ids");
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::string toGenerationConfig(std::optional<int32_t> bos, const std::vector<int32_t>& endTokens) {
  return toText(tokenIds(bos, endTokens));
}

TextFormat formatFromTokenizerConfig(std::string_view text) {
  const json file = parse(text);
  const Fields config(file);
  const auto token = [&](const std::string& key) {
    return config[key].is_object() ? config.object(key).text("content") : config.text(key);
  };
  TextFormat format{.bosToken = token("bos_token"), .eosToken = token("eos_token")};
  if (!config["chat_template"].is_array()) {
    format.chatTemplate = config.text("chat_template");
    return format;
  }
  for (const json& entry : config["chat_template"]) {
    const Fields named(entry, "chat_template.");
    if (named.text("name") == "default") format.chatTemplate = named.text("template");
  }
  return format;
}

std::string toTokenizerConfig(const TextFormat& format) {
  json config{{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
  for (const auto& [key, value] : {std::pair("chat_template", format.chatTemplate),
                                   {"bos_token", format.bosToken},
                                   {"eos_token", format.eosToken}}) {
    if (!value.empty()) config[key] = value;
  }
  return toText(config);
}

std::map<std::string, std::string> shardsInIndex(std::string_view text) {
  const json file = parse(text);
  const Fields index(file);
  if (!index["weight_map"].is_object()) throw index.error("weight_map", "expected the file of each tensor");
  const Fields map = index.object("weight_map");
  std::map<std::string, std::string> shards;
  for (const auto& entry : index["weight_map"].items()) shards[entry.key()] = map.text(entry.key());
  return shards;
}

}  // namespace trestle
