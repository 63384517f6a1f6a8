#include "convert/gguf_settings.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "convert/gguf_blocks.h"
#include "convert/model_files.h"

namespace trestle {
namespace {

using Family = Decoder::Family;
using Scaling = std::array<double, 4>;

/// By Family.
const std::vector<std::string> architectures{"gpt2", "llama", "qwen2"};

/// How many turns a pair of columns makes in `places` rows, unscaled.
double turnsOf(const Decoder& d, int64_t pair, double places) {
  const double exponent = -2.0 * static_cast<double>(pair) / static_cast<double>(d.headWidth);
  return std::pow(d.rotaryBase, exponent) * places / (2 * std::numbers::pi);
}

/// How many times slower each pair turns.
std::vector<float> factorsOf(const Decoder& d, const Scaling& scaling) {
  const auto [factor, few, many, places] = scaling;
  std::vector<float> factors;
  for (int64_t pair = 0; pair < d.headWidth / 2; ++pair) {
    const double kept = std::clamp((turnsOf(d, pair, places) - few) / (many - few), 0.0, 1.0);
    factors.push_back(static_cast<float>(1 / (kept + ((1 - kept) / factor))));
  }
  return factors;
}

/// The inverse of factorsOf. The share of its pace that a pair keeps is a ramp over its turns, and the
/// steepest line through two neighbours passes through all that are on the ramp.
std::optional<Scaling> scalingOf(const Decoder& d, const std::vector<float>& factors) {
  const double factor = std::ranges::max(factors);
  const auto places = static_cast<double>(std::min<int64_t>(d.context, 8192));
  const auto kept = [&](int64_t pair) { return ((factor / factors[pair]) - 1) / (factor - 1); };
  double few = turnsOf(d, 0, places);
  double span = HUGE_VAL;
  for (int64_t pair = 1; pair < std::ssize(factors); ++pair) {
    const double turns = turnsOf(d, pair, places);
    const double own = (turnsOf(d, pair - 1, places) - turns) / (kept(pair - 1) - kept(pair));
    if (own > 0 && own < span) std::tie(few, span) = std::pair(turns - (own * kept(pair)), own);
  }
  const double many = few + (std::isinf(span) ? few : span);
  // The factors are f32, and what they were made from is most likely whole.
  for (const Scaling& scaling :
       {Scaling{factor, std::round(few), std::round(many), places}, Scaling{factor, few, many, places}}) {
    const auto isNear = [](float a, float b) { return std::abs(a - b) <= 1e-5 * b; };
    if (scaling[1] > 0 && scaling[1] < scaling[2] &&
        std::ranges::equal(factorsOf(d, scaling), factors, isNear))
      return scaling;
  }
  return std::nullopt;
}

void readRotary(const GgufFile& file, const std::string& prefix, Decoder& d) {
  d.rotaryBase = file.positive(prefix + "rope.freq_base", 10000);
  if (const std::string key = prefix + "rope.dimension_count";
      file.integer(key, 0, INT32_MAX, d.headWidth) != d.headWidth)
    throw file.error(key, fmt::format("only a whole head, {}, is supported", d.headWidth));
  const std::string_view type = file.text(prefix + "rope.scaling.type", "linear");
  if (type != "none" && type != "linear")
    throw file.error(prefix + "rope.scaling.type", "only none is supported");
  for (const char* key : {"rope.scaling.factor", "rope.scale_linear", "rope.scaling.attn_factor"}) {
    if (file.positive(prefix + key, 1) != 1) throw file.error(prefix + key, "only 1 is supported");
  }
  const auto found = file.tensors().find(rotaryFactorsName);
  if (found == file.tensors().end()) return;
  const StoredTensor& tensor = found->second;
  if (tensor.quantization != Quantization::none || tensor.shape != Dims{d.headWidth / 2})
    throw InputError("the tensor {} must be {} floats", rotaryFactorsName, d.headWidth / 2);
  const std::vector<float> factors = tensor.decode().toVector();
  if (std::ranges::count(factors, 1) == std::ssize(factors)) return;
  d.rotaryScaling = scalingOf(d, factors);
  if (!d.rotaryScaling)
    throw InputError("the tensor {} is not Llama 3's rotary scaling, the only one supported",
                     rotaryFactorsName);
}

std::string epsilonKey(Family family) {
  return family == Family::gpt2 ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
}

const char* activationOf(Family family) { return family == Family::gpt2 ? "tanh_gelu" : "swish"; }

}  // namespace

Naming ggufNaming(Family family) {
  using Names = std::vector<std::string>;
  return {.tokens = "token_embd",
          .positions = "position_embd",
          .norm = "output_norm",
          .head = "output",
          .block = "blk.",
          .norm1 = "attn_norm",
          .qkv = family == Family::gpt2 ? Names{"attn_qkv"} : Names{"attn_q", "attn_k", "attn_v"},
          .output = "attn_output",
          .norm2 = "ffn_norm",
          .gate = "ffn_gate",
          .up = "ffn_up",
          .down = "ffn_down",
          .transposed = true,
          .pairs = family == Family::llama ? Decoder::Pairs::adjacent : Decoder::Pairs::halves};
}

Decoder readDecoder(const GgufFile& file) {
  if (file.integer("split.count", 0, INT32_MAX, 1) > 1)
    throw file.error("split.count",
                     "a model in several files is not supported; llama-gguf-split can merge them");
  if (file.text("general.type", "model") != "model")
    throw file.error("general.type", "only model is supported");
  const auto architecture = std::ranges::find(architectures, file.text("general.architecture"));
  if (architecture == architectures.end())
    throw file.error("general.architecture", "the supported architectures are " + join(architectures));
  const std::string prefix = *architecture + ".";
  const auto size = [&](const char* key, std::optional<int64_t> fallback = {}) {
    return file.integer(prefix + key, 1, largestSize, fallback);
  };
  for (const char* key : {"expert_count", "attention.sliding_window"}) {
    if (file.integer(prefix + key, 0, INT32_MAX, 0) != 0)
      throw file.error(prefix + key, "only 0 is supported");
  }
  if (!file.flag(prefix + "attention.causal", true))
    throw file.error(prefix + "attention.causal", "only true is supported");

  Decoder d{.family = static_cast<Family>(architecture - architectures.begin())};
  const Naming naming = ggufNaming(d.family);
  const auto table = file.tensors().find(naming.tokens + ".weight");
  if (table == file.tensors().end() || table->second.shape[0] > largestSize)
    throw InputError("the tensor {}.weight is missing, or has over {} rows", naming.tokens, largestSize);
  d.tokens = table->second.shape[0];
  d.context = size("context_length");
  d.blocks = file.integer(prefix + "block_count", 1, mostBlocks);
  d.width = size("embedding_length");
  d.hiddenWidth = size("feed_forward_length");
  d.heads = size("attention.head_count");
  d.keyHeads = size("attention.head_count_kv", d.heads);
  if (d.heads % d.keyHeads != 0)
    throw file.error(prefix + "attention.head_count_kv", "it must divide head_count");
  d.headWidth = size("attention.key_length", d.width / d.heads);
  if (size("attention.value_length", d.headWidth) != d.headWidth)
    throw file.error(prefix + "attention.value_length", "it must equal key_length");
  d.activation = activationOf(d.family);
  d.epsilon = file.positive(prefix + epsilonKey(d.family));
  d.pairs = naming.pairs;
  if (d.family != Family::gpt2) readRotary(file, prefix, d);

  const auto hasBias = [&](const std::string& part) {
    return file.tensors().contains(naming.block + "0." + part + ".bias");
  };
  d.qkvBias = hasBias(naming.qkv[0]);
  d.outputBias = d.qkvBias && hasBias(naming.output);
  d.hiddenBias = hasBias(naming.up);
  d.tied = !file.tensors().contains(naming.head + ".weight");
  return d;
}

Decoder nearestInGguf(Decoder decoder) {
  Decoder& d = decoder;
  const bool headsFillWidth = d.heads * d.headWidth == d.width;
  if (d.family == Family::gpt2) {
    d.keyHeads = d.heads;
    d.headWidth = d.width / d.heads;
    d.qkvBias = d.outputBias = d.hiddenBias = true;
  } else if (d.family == Family::nanochat) {
    throw InputError(
        "GGUF has no place for a model with qk_norm, such as NanoChat; write a Hugging Face folder");
  } else if (d.hiddenBias || d.rotaryScaling || !headsFillWidth || d.pairs == Decoder::Pairs::adjacent) {
    d.family = Family::llama;  // It has a place for every bias, so it also serves for an unusual Qwen.
  }
  d.activation = activationOf(d.family);
  return decoder;
}

void writeDecoder(GgufWriter& file, const Decoder& decoder) {
  const Decoder& d = decoder;
  const std::string& architecture = architectures.at(static_cast<size_t>(d.family));
  const std::string prefix = architecture + ".";
  file.set("general.architecture", architecture);
  for (const auto& [key, size] : {std::pair("vocab_size", d.tokens),
                                  {"context_length", d.context},
                                  {"block_count", d.blocks},
                                  {"embedding_length", d.width},
                                  {"feed_forward_length", d.hiddenWidth},
                                  {"attention.head_count", d.heads},
                                  {"attention.head_count_kv", d.keyHeads},
                                  {"attention.key_length", d.headWidth},
                                  {"attention.value_length", d.headWidth}}) {
    file.set(prefix + key, static_cast<uint32_t>(size));
  }
  file.set(prefix + epsilonKey(d.family), static_cast<float>(d.epsilon));
  if (d.family == Family::gpt2) return;
  file.set(prefix + "rope.dimension_count", static_cast<uint32_t>(d.headWidth));
  file.set(prefix + "rope.freq_base", static_cast<float>(d.rotaryBase));
  if (!d.rotaryScaling) return;
  const GgufType& type = ggufType(DType::f32);
  file.add(rotaryFactorsName, {d.headWidth / 2}, type,
           [&type, factors = factorsOf(d, *d.rotaryScaling)] { return quantize(factors, type, 1); });
}

}  // namespace trestle
