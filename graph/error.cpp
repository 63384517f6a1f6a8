#include "graph/error.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <numeric>

namespace trestle {
namespace {

size_t editDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::atomic<void (*)(const std::string&)> warningHandler = nullptr;

}  // namespace

std::string join(const std::vector<std::string>& words, std::string_view separator) {
  return fmt::to_string(fmt::join(words, separator));
}

std::string suggest(std::string_view unknown, const std::vector<std::string>& valid) {
  if (valid.empty()) return "there are none to choose from";
  const auto distance = [&](const std::string& name) { return editDistance(unknown, name); };
  // Of two equally near, one of the same length is the likelier: swapped letters count as two edits.
  const auto rank = [&](const std::string& name) {
    return std::pair(distance(name), name.size() != unknown.size());
  };
  const std::string& nearest = *std::ranges::min_element(valid, {}, rank);
  const bool near = distance(nearest) <= std::max<size_t>(2, nearest.size() / 3) ||
                    (unknown.size() >= 4 && nearest.starts_with(unknown));
  return near ? fmt::format("did you mean '{}'?", nearest) : fmt::format("use one of: {}", join(valid));
}

void warn(const std::string& message) {
  if (const auto handler = warningHandler.load()) {
    handler(message);
  } else {
    std::fputs(("warning: " + message + "\n").c_str(), stderr);
  }
}

void setWarningHandler(void (*handler)(const std::string&)) { warningHandler = handler; }

}  // namespace trestle
