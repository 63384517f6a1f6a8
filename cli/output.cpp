#include "cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "graph/error.h"

namespace trestle::cli {
namespace {

bool progressShown = false;

}  // namespace

void clearProgress() noexcept {
  if (std::exchange(progressShown, false)) std::fputs("\r\033[K", stderr);
}

void showProgress(const std::string& before, double fraction, const std::string& after) {
  if (isatty(STDERR_FILENO) == 0) return;
  constexpr int width = 20;
  fmt::print(stderr, "\r{} [{:<{}}] {}\033[K", before,
             std::string(static_cast<size_t>(fraction * width), '='), width, after);
  progressShown = true;
}

void print(const std::string& line) {
  clearProgress();
  fmt::print("{}\n", line);
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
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
  clearProgress();
  fmt::print(stderr, "{}\n", line);
}

std::string grouped(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }
double mebibytes(int64_t bytes) { return static_cast<double>(bytes) / 0x1p20; }

}  // namespace trestle::cli
