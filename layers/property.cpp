#include "layers/property.h"

#include <algorithm>

namespace trestle {

PropertyBase::PropertyBase(Configurable* owner, std::string key, Default fallback, std::string help,
                           std::string expected)
    : key(std::move(key)),
      fallback(std::move(fallback)),
      help(std::move(help)),
      expected(std::move(expected)),
      owner_(owner) {
  owner->properties_.push_back(this);
}

void PropertyBase::set(const Setting& setting) {
  if (locked_) throw error(setting, "this cannot change once the model is compiled");
  bool valid = false;
  try {
    valid = !setting.value.empty() && parse(setting);
  } catch (const InputError& problem) {
    throw error(setting, problem.what());
  }
  if (!valid) throw error(setting, "expected " + expected);
  given_ = setting;
}

InputError PropertyBase::error(const Setting& setting, const std::string& problem) const {
  return InputError("{}{} {} = {}: {}", setting.origin.prefix(), owner_->label(), key, setting.value,
                    problem);
}

InputError PropertyBase::error(const std::string& problem) const {
  return error(given_.value_or(Setting{key, fallback.text, owner_->origin_}), problem);
}

void PropertyBase::throwMissing() const {
  throw owner_->error(fmt::format("needs the key '{}': {}", key, expected));
}

PropertyBase& Configurable::property(const Setting& setting) const {
  std::vector<std::string> keys;
  for (PropertyBase* property : properties_) {
    if (property->key == setting.key) return *property;
    keys.push_back(property->key);
  }
  throw InputError("{}{} has no key '{}'; {}", setting.origin.prefix(), label(), setting.key,
                   suggest(setting.key, keys));
}

void Configurable::set(const Setting& setting) { property(setting).set(setting); }

void Configurable::setProperty(const std::vector<std::string>& settings) {
  for (const Setting& setting : parseSettings(settings)) set(setting);
}

std::string Configurable::getProperty(const std::string& key) const {
  const PropertyBase& found = property({toLower(key), "", {}});
  return found.given() != nullptr ? found.given()->value : found.fallback.text;
}

void Configurable::configure(const Section& section) {
  section_ = section.name;
  origin_ = section.origin;
  for (const Setting& setting : section.settings) {
    if (setting.key != "type") set(setting);
  }
}

Section Configurable::describe() const {
  Section section{section_, {}, origin_};
  if (!type_.empty()) section.settings.push_back({"type", type_, origin_});
  for (const PropertyBase* property : properties_) {
    if (property->given() != nullptr) section.settings.push_back(*property->given());
  }
  return section;
}

void Configurable::checkRequired() const {
  for (const PropertyBase* property : properties_) {
    if (property->fallback.required && property->given() == nullptr) property->throwMissing();
  }
}

InputError Configurable::error(const std::string& problem) const {
  return InputError("{}{} {}", origin_.prefix(), label(), problem);
}

std::string Configurable::label() const { return fmt::format("[{}]", section_.empty() ? type_ : section_); }

}  // namespace trestle
