#include "convert/keras_config.h"

namespace trestle::keras_config {

std::vector<int64_t> numbers(const Fields& config, const std::string& key) {
  std::vector<int64_t> all;
  const auto add = [&](const json& value) {
    if (!value.is_null() && !value.is_number_integer()) throw config.error(key, "expected whole numbers");
    all.push_back(value.is_null() ? -1 : value.get<int64_t>());
  };
  if (!config.has(key)) throw config.error(key, "expected whole numbers");
  for (const json& item : config[key]) {
    for (const json& value : item) add(value);
    if (item.is_null()) add(item);
  }
  if (all.empty()) throw config.error(key, "expected whole numbers");
  return all;
}

std::string listed(const std::vector<int64_t>& values, std::string_view separator) {
  std::vector<std::string> texts;
  for (const int64_t value : values) texts.push_back(std::to_string(value));
  return join(texts, separator);
}

std::string sizes(const Fields& config, const std::string& key) { return listed(numbers(config, key)); }

std::string number(const Fields& config, const std::string& key) {
  if (!config[key].is_number()) throw config.error(key, "expected a number");
  return config[key].dump();
}

std::string flag(bool value) { return value ? "true" : "false"; }

std::string activationOf(const Fields& config, const std::string& key) {
  std::string name = config.text(key, "linear");
  if (name == "linear") return "none";
  if (name == "silu") return "swish";
  const std::vector<std::string> same{"relu", "tanh",     "sigmoid", "softmax", "swish",
                                      "gelu", "softplus", "elu",     "selu",    "mish"};
  if (std::ranges::count(same, name) == 0) throw config.error(key, "the supported ones are " + join(same));
  return name;
}

void collectReferences(const json& value, std::vector<std::string>& names, int depth) {
  if (!value.is_structured() || depth > 12) return;
  const bool isReference =
      value.is_array() && value.size() >= 3 && value[0].is_string() && value[1].is_number();
  if (isReference) {
    if (value[2] != 0) throw InputError("only a layer's first output is supported");
    names.push_back(value[0].get<std::string>());
  }
  for (const json& item : value) collectReferences(item, names, depth + 1);
}

const json& keywordsOf(const json& nodes) {
  static const json none;
  if (!nodes.is_array() || nodes.empty()) return none;
  const json& node = nodes[0];
  if (node.is_object()) return Fields(node)["kwargs"];
  return node.is_array() && !node.empty() && node[0].is_array() && node[0].size() > 3 ? node[0][3] : none;
}

}  // namespace trestle::keras_config
