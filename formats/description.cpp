#include "formats/description.h"

#include <algorithm>

#include "graph/error.h"

namespace trestle {

const Setting* Section::find(std::string_view key) const {
  const auto found = std::ranges::find(settings, key, &Setting::key);
  return found == settings.end() ? nullptr : &*found;
}

void Section::set(Setting setting) {
  const auto found = std::ranges::find(settings, setting.key, &Setting::key);
  if (found == settings.end()) {
    settings.push_back(std::move(setting));
  } else {
    *found = std::move(setting);
  }
}

std::vector<Setting> parseSettings(const std::vector<std::string>& texts, const Origin& origin) {
  std::vector<Setting> settings;
  for (const std::string& text : texts) {
    for (const std::string_view piece : split(text, '|')) {
      if (piece.empty()) continue;
      const size_t equals = piece.find('=');
      if (equals == std::string::npos) throw InputError("{}'{}' is not key=value", origin.prefix(), piece);
      settings.push_back(
          {toLower(trim(piece.substr(0, equals))), std::string(trim(piece.substr(equals + 1))), origin});
    }
  }
  return settings;
}

std::string toLower(std::string_view text) {
  // Not std::tolower, which follows the host program's locale.
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n\f\v";
  const size_t first = text.find_first_not_of(blanks);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    pieces.emplace_back(trim(text.substr(start, end - start)));
    start = end + 1;
  }
  return pieces;
}

}  // namespace trestle
