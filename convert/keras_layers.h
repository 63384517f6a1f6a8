// A Keras model's configuration, as our layers.
#pragma once

#include "convert/json_fields.h"
#include "formats/description.h"

namespace trestle {

/// Nested models go this deep at most.
constexpr int deepestKerasModel = 16;

/// A layer with weights keeps its name. Throws InputError, listing every class that is not supported.
Description describeKeras(const config_json::json& model, const std::vector<std::string>& overrides);

}  // namespace trestle
