// The values of a Keras configuration, most of them as the text of one of our settings.
#pragma once

#include "convert/json_fields.h"

namespace trestle::keras_config {

using config_json::Fields;
using config_json::json;

/// One number, or a list of numbers or of pairs. A null stands for -1.
std::vector<int64_t> numbers(const Fields& config, const std::string& key);
std::string listed(const std::vector<int64_t>& values, std::string_view separator = ",");
/// Those numbers, with commas.
std::string sizes(const Fields& config, const std::string& key);
std::string number(const Fields& config, const std::string& key);
std::string flag(bool value);
/// Under our name for it.
std::string activationOf(const Fields& config, const std::string& key);

/// Adds the layers that an `inbound_nodes`, `input_layers` or `output_layers` refers to, in order: each by a
/// list [name, node, output, ...], which Keras 3 wraps in objects.
void collectReferences(const json& value, std::vector<std::string>& names, int depth = 0);
/// The keyword arguments of a layer's call, from its `inbound_nodes`.
const json& keywordsOf(const json& nodes);

}  // namespace trestle::keras_config
