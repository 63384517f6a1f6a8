// LoRA in imported models. Other formats have no place for adapters, so they are merged on the way out.
#pragma once

#include <memory>

#include "formats/description.h"
#include "tensor/array.h"

namespace trestle {

class Model;

/// Whether a weight, named "layer:weight", is one of an adapter's two.
bool isAdapter(std::string_view weight);

/// An imported model's sections after the user's overrides, with their repeats expanded. If any layer then
/// has `lora_rank`, the others are not trained unless they say so, or one that shares their weights does.
Description withOverrides(Description sections, const std::vector<std::string>& overrides);

/// The same layers with new weights, no adapters and no rounding. Null if the model has neither.
std::unique_ptr<Model> plainLayers(Model& model);

bool hasAdapter(Model& model, const std::string& weight);
/// A weight, plus what any adapter adds to it.
Array mergedWeight(Model& model, const std::string& weight);

}  // namespace trestle
