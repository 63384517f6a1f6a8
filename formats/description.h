// A model as plain text settings, whatever file or program they came from.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace trestle {

/// Where a setting was written, for error messages and relative paths.
struct Origin {
  /// "model.ini:14", "--set fc.unit=3", or empty for a call from C++.
  std::string place;
  /// Relative paths start here; empty means the current folder.
  std::filesystem::path folder;

  /// "model.ini:14: ", or nothing.
  std::string prefix() const { return place.empty() ? "" : place + ": "; }
};

struct Setting {
  std::string key;  ///< In lower case.
  std::string value;
  Origin origin;
};

struct Section {
  std::string name;  ///< In lower case.
  std::vector<Setting> settings;
  Origin origin;

  const Setting* find(std::string_view key) const;
  /// Replaces the setting with the same key, or appends.
  void set(Setting setting);
};

using Description = std::vector<Section>;

/// Reads "key=value" strings, each of which may hold several settings between vertical bars.
std::vector<Setting> parseSettings(const std::vector<std::string>& texts, const Origin& origin = {});

std::string toLower(std::string_view text);
std::string_view trim(std::string_view text);
/// The trimmed pieces between the separators.
std::vector<std::string> split(std::string_view text, char separator);

}  // namespace trestle
