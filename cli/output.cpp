#include "cli/output.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>

#include "engine/system.h"
#include "graph/error.h"

namespace trestle::cli {
namespace {

bool progressShown = false;
bool silent = false;

}  // namespace

void silence() { silent = true; }

void clearProgress() noexcept {
  if (std::exchange(progressShown, false)) std::fputs("\r\033[K", stderr);
}

void showProgress(const std::string& before, double fraction, const std::vector<std::string>& after) {
  if (silent || !os::isTerminal(stderr)) return;
  const int columns = os::terminalColumns(stderr);
  constexpr int width = 10;
  std::string line =
      fmt::format("{} [{:<{}}]", before, std::string(static_cast<size_t>(fraction * width), '='), width);
  for (const std::string& field : after) {
    const std::string longer = fmt::format("{}  {}", line, field);
    const auto startsLetter = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
    // A line that wraps cannot be drawn over.
    if (columns > 0 && std::ranges::count_if(longer, startsLetter) >= columns) break;
    line = longer;
  }
  fmt::print(stderr, "\r{}\033[K", line);
  progressShown = true;
}

void print(const std::string& line) { printPart(line + '\n'); }

void printPart(std::string_view text) {
  if (silent) return;
  clearProgress();
  fmt::print("{}", text);
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output: {}", std::strerror(errno));
}

void printJson(const Json& object) { print(object.dump(-1, ' ', false, Json::error_handler_t::replace)); }

void printTable(std::string_view alignments, const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(alignments.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (std::vector<std::string> row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      if (alignments[i] == 'r') {
        row[i] = fmt::format("{:>{}}", row[i], widths[i]);
      } else if (i + 1 < row.size()) {
        row[i] = fmt::format("{:<{}}", row[i], widths[i]);
      }
    }
    print(join(row, "  "));
  }
}

void note(const std::string& line) {
  if (silent) return;
  clearProgress();
  fmt::print(stderr, "{}\n", line);
}

std::string grouped(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }
double mebibytes(int64_t bytes) { return static_cast<double>(bytes) / 0x1p20; }

}  // namespace trestle::cli
