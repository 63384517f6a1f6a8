// What the readers and writers of Hugging Face's JSON files share.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "convert/model_files.h"

namespace trestle::config_json {

using nlohmann::json;

/// Throws InputError unless it is an object.
json parse(std::string_view text);
std::string toText(const json& file);

/// The fields of an object, where null counts as missing.
class Fields {
 public:
  explicit Fields(const json& object, std::string prefix = "")
      : object_(object), prefix_(std::move(prefix)) {}

  const json& operator[](const std::string& key) const {
    static const json missing;
    const auto found = object_.find(key);
    return found == object_.end() ? missing : *found;
  }
  bool has(const std::string& key) const { return !(*this)[key].is_null(); }

  InputError error(const std::string& key, std::string_view problem) const {
    const json& value = (*this)[key];
    if (value.is_null()) return InputError("{}{} is missing; {}", prefix_, key, problem);
    return InputError("{}{}{:.80}: {}", prefix_, key, value.is_primitive() ? " = " + value.dump() : "",
                      problem);
  }

  int64_t size(const std::string& key, std::optional<int64_t> fallback = {},
               int64_t most = largestSize) const {
    const json& value = (*this)[key];
    if (value.is_null() && fallback) return *fallback;
    if (!value.is_number_unsigned() || value.get<int64_t>() < 1 || value.get<int64_t>() > most)
      throw error(key, fmt::format("expected a whole number from 1 to {}", most));
    return value.get<int64_t>();
  }

  double positive(const std::string& key, std::optional<double> fallback = {}) const {
    const json& value = (*this)[key];
    if (value.is_null() && fallback) return *fallback;
    if (!value.is_number() || value.get<double>() <= 0) throw error(key, "expected a number above 0");
    return value.get<double>();
  }

  bool flag(const std::string& key, bool fallback) const {
    if (has(key) && !(*this)[key].is_boolean()) throw error(key, "expected true or false");
    return has(key) ? (*this)[key].get<bool>() : fallback;
  }

  std::string text(const std::string& key, const std::string& fallback = "") const {
    if (has(key) && !(*this)[key].is_string()) throw error(key, "expected a string");
    return has(key) ? (*this)[key].get<std::string>() : fallback;
  }

  Fields object(const std::string& key) const {
    if (has(key) && !(*this)[key].is_object()) throw error(key, "expected an object");
    return Fields((*this)[key], prefix_ + key + ".");
  }

  /// Refuses a field that is there with any other value.
  void supportOnly(const std::string& key, const json& value) const {
    if (has(key) && (*this)[key] != value)
      throw error(key, fmt::format("only {} is supported", value.dump()));
  }

 private:
  const json& object_;
  std::string prefix_;
};

/// Under our name for it.
std::string readActivation(const Fields& config, const std::string& key, const std::string& fallback);
std::string_view theirActivation(const std::string& ours);
/// Refuses a model that is quantised or brings its own code.
void checkIsPlain(const Fields& config);

}  // namespace trestle::config_json
