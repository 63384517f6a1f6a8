#include "formats/description_json.h"

#include <nlohmann/json.hpp>

#include "formats/file.h"
#include "formats/json_limits.h"
#include "graph/error.h"

namespace trestle {

using nlohmann::json;

std::string toJson(const Description& description) {
  json sections = json::array();
  for (const Section& section : description) {
    json settings = json::array();
    for (const Setting& setting : section.settings)
      settings.push_back(json::array({setting.key, setting.value}));
    sections.push_back({{"name", section.name}, {"settings", std::move(settings)}});
  }
  return sections.dump(-1, ' ', false, json::error_handler_t::replace);
}

Description descriptionFromJson(const std::string& text, const Origin& origin) {
  try {
    const json sections = json::parse(namingFile(origin.place, [&] { return withinJsonLimits(text); }));
    Description description;
    for (const json& fields : sections.get_ref<const json::array_t&>()) {
      Section section{toLower(fields.at("name").get<std::string>()), {}, origin};
      for (const json& pair : fields.at("settings").get_ref<const json::array_t&>()) {
        section.settings.push_back(
            {toLower(pair.at(0).get<std::string>()), pair.at(1).get<std::string>(), origin});
      }
      description.push_back(std::move(section));
    }
    return description;
  } catch (const json::exception& problem) {
    throw InputError("{}the model's description is damaged: {}", origin.prefix(), problem.what());
  }
}

}  // namespace trestle
