#include "convert/adapters.h"

#include "convert/twin.h"
#include "formats/ini.h"
#include "formats/ini_repeat.h"
#include "model/model.h"

namespace trestle {
namespace {

constexpr std::string_view matrixEnding = "weight";

/// Of "layer:up_weight", "layer:up_lora_a" or "layer:up_lora_b".
std::string factorOf(const std::string& weight, char which) {
  return weight.substr(0, weight.size() - matrixEnding.size()) + "lora_" + which;
}

std::string valueIn(const Section& section, std::string_view key) {
  const Setting* setting = section.find(key);
  return setting != nullptr ? setting->value : "";
}

void freezeBesideAdapters(Description& sections) {
  const auto isAdapted = [](const Section& section) { return !valueIn(section, "lora_rank").empty(); };
  if (std::ranges::none_of(sections, isAdapted)) return;
  // Whether shared weights are trained is up to their owner.
  std::map<std::string, Setting> asked;
  for (const Section& section : sections) {
    if (const Setting* own = section.find("trainable")) asked.emplace(valueIn(section, "shared_from"), *own);
  }
  for (Section& section : sections) {
    if (isReservedSection(section.name) || isAdapted(section) || section.find("trainable") != nullptr)
      continue;
    const auto found = asked.find(section.name);
    section.set(found != asked.end() ? found->second : Setting{"trainable", "false", section.origin});
  }
}

}  // namespace

bool isAdapter(std::string_view weight) { return weight.ends_with("lora_a") || weight.ends_with("lora_b"); }

Description withOverrides(Description sections, const std::vector<std::string>& overrides) {
  for (const std::string& change : overrides) applyOverride(sections, change);
  Description expanded = expandRepeats(sections);
  freezeBesideAdapters(expanded);
  return expanded;
}

std::unique_ptr<Model> plainLayers(Model& model) {
  if (std::ranges::none_of(model.weightNames(), isAdapter) && model.quantizeWeights.given() == nullptr)
    return nullptr;
  Description sections = model.description();
  for (Section& section : sections)
    std::erase_if(section.settings, [](const Setting& setting) {
      return setting.key.starts_with("lora_") || setting.key.starts_with("quantize_");
    });
  std::unique_ptr<Model> plain = createModel();
  plain->apply(sections);
  return plain;
}

bool hasAdapter(Model& model, const std::string& weight) {
  return weight.ends_with(matrixEnding) && std::ranges::count(model.weightNames(), factorOf(weight, 'a')) > 0;
}

Array mergedWeight(Model& model, const std::string& weight) {
  Array merged = model.getWeight(weight);
  if (!hasAdapter(model, weight)) return merged;
  // [inputs, rank] and [rank, outputs].
  const std::vector<float> a = model.getWeight(factorOf(weight, 'a')).toVector();
  const std::vector<float> b = model.getWeight(factorOf(weight, 'b')).toVector();
  const Layer& layer = *model.findLayer(weight.substr(0, weight.find(':')));
  const int64_t rank = sizeOf(layer, "lora_rank");
  const auto count = static_cast<double>(rank);
  const auto scale =
      static_cast<float>(valueOf(layer, "lora_alpha", kinds::number()).value_or(count) / count);
  const int64_t outputs = merged.shape()[-1];
  const std::span<float> values = merged.values<float>();
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    float* const row = &values[i / rank * outputs];
    const float* const added = &b[i % rank * outputs];
    const float factor = scale * a[i];
    for (int64_t column = 0; column < outputs; ++column) row[column] += factor * added[column];
  }
  return merged;
}

}  // namespace trestle
