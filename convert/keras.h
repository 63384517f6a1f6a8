// Keras's .keras and .h5 files. docs/weights.md lists the layers.
#pragma once

#include "convert/weight_source.h"

namespace trestle {

/// By its name.
bool isKerasFile(const std::filesystem::path& path);

/// Under the names "LAYER.kernel", "LAYER.query.bias", "LAYER.backward.kernel" and so on.
WeightSource readKerasWeights(const std::filesystem::path& path);

/// The layers and their weights, into an empty model. Images go in and come out as C:H:W.
void loadKeras(Model& model, const std::filesystem::path& path, const std::vector<std::string>& overrides);

}  // namespace trestle
