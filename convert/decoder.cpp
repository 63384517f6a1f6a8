#include "convert/decoder.h"

#include <fmt/format.h>

#include "convert/adapters.h"
#include "convert/twin.h"
#include "formats/ini.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

using Family = Decoder::Family;

constexpr const char* writable =
    "only GPT-2, Llama, Qwen 2 and, as a folder, NanoChat can be written for Hugging Face or llama.cpp; a "
    ".safetensors file takes any model";

const Layer* firstOf(const Model& model, std::initializer_list<std::string_view> types) {
  const auto found = std::ranges::find_first_of(model.layers(), types, {}, &Layer::getType);
  return found == model.layers().end() ? nullptr : found->get();
}

const Layer& needed(const Model& model, std::initializer_list<std::string_view> types) {
  if (const Layer* layer = firstOf(model, types)) return *layer;
  throw InputError("the model has no {} layer; {}", *types.begin(), writable);
}

}  // namespace

Description describe(const Decoder& decoder, const Origin& origin,
                     const std::vector<std::string>& overrides) {
  const Decoder& d = decoder;
  const bool isGpt2 = d.family == Family::gpt2;
  const bool isNanoChat = d.family == Family::nanochat;
  Description sections;
  const auto add = [&](const char* name, const std::string& settings) {
    sections.push_back({name, parseSettings({settings}, origin), origin});
  };
  const std::string norm =
      fmt::format("type = {} | epsilon = {}{}", isGpt2 ? "layer_normalization | axis = 3" : "rmsnorm",
                  d.epsilon, isNanoChat ? " | trainable = false" : "");
  std::string attention = fmt::format(
      "type = transformer_attention | num_heads = {} | num_kv_heads = {} | head_dim = {} | disable_bias = {}",
      d.heads, d.keyHeads, d.headWidth, !d.qkvBias);
  if (d.qkvBias && !d.outputBias) attention += " | output_bias = false";
  if (isNanoChat) attention += " | qk_norm = true";
  if (!d.joined) attention += " | joined_weights = false";
  if (!isGpt2) {
    attention += fmt::format(" | rotary = {} | rotary_base = {}",
                             d.pairs == Decoder::Pairs::adjacent ? "adjacent" : "halves", d.rotaryBase);
  }
  if (d.rotaryScaling) attention += fmt::format(" | rotary_scaling = {}", fmt::join(*d.rotaryScaling, ", "));

  add("model", "");
  add("optimizer", "type = adamw | learning_rate = 0.00002");
  add("tokens", fmt::format("type = embedding | input_shape = {} | in_dim = {} | out_dim = {}", d.context,
                            d.tokens, d.width));
  if (isGpt2) add("positions", fmt::format("type = position_embedding | max_timestep = {}", d.context));
  if (isNanoChat) add("norm0", norm);
  add("block", fmt::format("repeat = {}", d.blocks));
  add("block/norm1", norm);
  add("block/attention", attention);
  add("block/sum1", "type = addition | input_layers = block, block/attention");
  add("block/norm2", norm);
  add("block/mlp",
      fmt::format("type = feed_forward | unit = {} | hidden_activation = {} | gated = {} | disable_bias = {}",
                  d.hiddenWidth, d.activation, d.isGated(), !d.hiddenBias));
  add("block/sum2", "type = addition | input_layers = block/sum1, block/mlp");
  add("norm", norm);
  add("head",
      fmt::format("type = token_head | unit = {}{}", d.tokens, d.tied ? " | shared_from = tokens" : ""));
  if (d.softCap > 0) sections.back().set({"soft_cap", fmt::format("{}", d.softCap), origin});
  add("loss", "type = cross_tokens");
  return withOverrides(std::move(sections), overrides);
}

Decoder guessDecoder(Model& model) {
  const Network& network = model.runner().network;
  const Layer& attention = needed(model, {"transformer_attention"});
  const Layer& tokens = needed(model, {"embedding"});
  const Layer& hidden = needed(model, {"feed_forward"});
  const Layer* positions = firstOf(model, {"position_embedding"});
  if (network.inputFields().size() != 1 || network.resultShapes().size() != 1)
    throw InputError("the model has several inputs or outputs; {}", writable);

  Decoder d;
  d.tokens = sizeOf(tokens, "in_dim");
  d.context = network.inputFields()[0].shape.count();
  if (positions != nullptr) d.context = sizeOf(*positions, "max_timestep", d.context);
  d.blocks = std::ranges::count(model.layers(), attention.getType(), &Layer::getType);
  d.width = sizeOf(tokens, "out_dim");
  d.heads = sizeOf(attention, "num_heads");
  d.keyHeads = sizeOf(attention, "num_kv_heads", d.heads);
  d.headWidth = sizeOf(attention, "head_dim", d.width / d.heads);
  d.hiddenWidth = sizeOf(hidden, "unit", 4 * d.width);
  d.activation = toLower(hidden.getProperty("hidden_activation"));
  d.epsilon =
      *valueOf(needed(model, {"rmsnorm", "rms_norm", "layer_normalization"}), "epsilon", kinds::number());
  d.rotaryBase = *valueOf(attention, "rotary_base", kinds::number());
  if (const auto scaling = valueOf(attention, "rotary_scaling", kinds::listOf(kinds::number()));
      scaling && scaling->size() == 4)
    std::ranges::copy(*scaling, d.rotaryScaling.emplace().begin());
  d.qkvBias = !isSet(attention, "disable_bias");
  d.outputBias = d.qkvBias && isSet(attention, "output_bias");
  d.hiddenBias = !isSet(hidden, "disable_bias");
  d.tied = !needed(model, {"token_head"}).getProperty("shared_from").empty();
  d.family = d.qkvBias == d.outputBias ? Family::llama : Family::qwen2;
  if (isSet(attention, "qk_norm")) d.family = Family::nanochat;
  if (positions != nullptr) d.family = Family::gpt2;
  if (d.family == Family::nanochat)
    d.softCap = *valueOf(needed(model, {"token_head"}), "soft_cap", kinds::number());
  if (toLower(attention.getProperty("rotary")) == "adjacent") d.pairs = Decoder::Pairs::adjacent;
  d.joined = d.family == Family::gpt2 || isSet(attention, "joined_weights");
  return d;
}

std::map<std::string, std::string> matchWeights(const Decoder& decoder, Model& model) {
  constexpr std::array names{"GPT-2", "Llama", "Qwen 2", "NanoChat"};
  return matchTwin(model, describe(decoder, {}), names.at(static_cast<size_t>(decoder.family)), writable);
}

}  // namespace trestle
