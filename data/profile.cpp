#include "data/profile.h"

#include <nlohmann/json.hpp>

#include "formats/json_limits.h"
#include "graph/error.h"

namespace trestle {
namespace {

using nlohmann::json;
using Fields = std::map<std::string, FieldProfile>;

/// Room for all the words that an embedding can take.
constexpr int64_t mostValues = int64_t{1} << 25;

json write(const Fields& fields) {
  json object = json::object();
  for (const auto& [layer, field] : fields) {
    json& entry = object[layer] = json::object();
    if (!field.names.columns.empty()) entry["columns"] = field.names.columns;
    if (!field.names.classes.empty()) entry["classes"] = field.names.classes;
    if (!field.names.tokenizer.empty()) entry["tokenizer"] = field.names.tokenizer;
    if (!field.scaling.mean.empty())
      entry.update({{"mean", field.scaling.mean}, {"std", field.scaling.deviation}});
    if (const TextFormat& text = field.text; text != TextFormat{}) {
      entry["text"] = {{"chat_template", text.chatTemplate},
                       {"bos_token", text.bosToken},
                       {"eos_token", text.eosToken},
                       {"end_tokens", text.endTokens},
                       {"starts_with_bos", text.startsWithBos}};
    }
  }
  return object;
}

TextFormat readText(const json& text) {
  for (const json& id : text.value("end_tokens", json::array())) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX)
      throw InputError("an end token is not an id");
  }
  return {text.value("chat_template", ""), text.value("bos_token", ""), text.value("eos_token", ""),
          text.value("end_tokens", std::vector<int32_t>{}), text.value("starts_with_bos", true)};
}

Fields read(const json& object) {
  Fields fields;
  for (const auto& [layer, entry] : object.get_ref<const json::object_t&>()) {
    const std::vector<std::string> noNames;
    const std::vector<float> noNumbers;
    const Scaling scaling{entry.value("mean", noNumbers), entry.value("std", noNumbers)};
    if (scaling.mean.size() != scaling.deviation.size() ||
        !std::ranges::all_of(scaling.deviation, [](float value) { return value > 0; })) {
      throw InputError("the normalisation of [{}] is damaged", layer);
    }
    fields[layer] = {
        {entry.value("columns", noNames), entry.value("classes", noNames), entry.value("tokenizer", "")},
        scaling,
        entry.contains("text") ? readText(entry.at("text")) : TextFormat{}};
  }
  return fields;
}

}  // namespace

bool DataProfile::scales() const {
  return std::ranges::any_of(inputs, [](const auto& entry) { return !entry.second.scaling.mean.empty(); });
}

const FieldProfile& DataProfile::of(const Field& field) const {
  static const FieldProfile nothing;
  const Fields& fields = field.role == Field::Role::input ? inputs : labels;
  const auto found = fields.find(field.name);
  return found == fields.end() ? nothing : found->second;
}

FieldProfile& DataProfile::edit(const Field& field) {
  return (field.role == Field::Role::input ? inputs : labels)[field.name];
}

std::string toJson(const DataProfile& profile) {
  try {
    return json{{"inputs", write(profile.inputs)}, {"labels", write(profile.labels)}}.dump();
  } catch (const json::type_error&) {
    throw InputError(
        "the name of a class or a column is not UTF-8; save the file as CSV UTF-8, or rename the folder");
  }
}

DataProfile profileFromJson(const std::string& text) {
  try {
    const json object = json::parse(withinJsonLimits(text, mostValues));
    return {read(object.at("inputs")), read(object.at("labels"))};
  } catch (const json::exception& problem) {
    throw InputError("its record of classes and normalisation is damaged: {}", problem.what());
  }
}

}  // namespace trestle
