#include "convert/json_fields.h"

#include <algorithm>

#include "formats/json_limits.h"

namespace trestle::config_json {
namespace {

/// Their name and ours. The first with our name is the one that is written.
struct Activation {
  std::string_view theirs;
  std::string_view ours;
};
constexpr auto activations = std::to_array<Activation>({{"gelu", "gelu"},
                                                        {"gelu_new", "tanh_gelu"},
                                                        {"gelu_pytorch_tanh", "tanh_gelu"},
                                                        {"gelu_fast", "tanh_gelu"},
                                                        {"quick_gelu", "sigmoid_gelu"},
                                                        {"relu", "relu"},
                                                        {"relu2", "squared_relu"},
                                                        {"silu", "swish"},
                                                        {"swish", "swish"}});

}  // namespace

json parse(std::string_view text) {
  try {
    json file = json::parse(withinJsonLimits(text));
    if (file.is_object()) return file;
  } catch (const json::exception& problem) {
    throw InputError("it is not valid JSON, or is cut short: {:.200}", problem.what());
  }
  throw InputError("it is not a JSON object");
}

std::string toText(const json& file) { return file.dump(2) + "\n"; }

std::string readActivation(const Fields& config, const std::string& key, const std::string& fallback) {
  const auto* found = std::ranges::find(activations, config.text(key, fallback), &Activation::theirs);
  if (found != activations.end()) return std::string(found->ours);
  std::vector<std::string> names;
  for (const Activation& activation : activations) names.emplace_back(activation.theirs);
  throw config.error(key, "the supported ones are " + join(names));
}

std::string_view theirActivation(const std::string& ours) {
  const auto* found = std::ranges::find(activations, ours, &Activation::ours);
  if (found == activations.end())
    throw InputError("hidden_activation = {} cannot be written in this format", ours);
  return found->theirs;
}

void checkIsPlain(const Fields& config) {
  if (config.has("quantization_config"))
    throw config.error("quantization_config",
                       "quantised weights are not supported; use the model in f32, f16 or bf16");
  if (config.has("auto_map"))
    throw config.error("auto_map", "a model that brings its own code is not supported");
}

}  // namespace trestle::config_json
