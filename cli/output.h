// Results go to standard output; progress and remarks to standard error.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace trestle::cli {

using Json = nlohmann::ordered_json;

/// Each prints a line at once, and throws if it cannot be written.
void print(const std::string& line);
/// The same with no end of line.
void printPart(std::string_view text);
void printJson(const Json& object);
/// The first row is the heading. `alignments` has an l or an r for each column.
void printTable(std::string_view alignments, const std::vector<std::vector<std::string>>& rows);

/// From now on nothing here prints: for every rank but the first.
void silence();

void note(const std::string& line);
/// A bar that redraws itself, if standard error is a terminal. Any other output clears it first.
/// Of the fields after it, as many are shown as fit on the line.
void showProgress(const std::string& before, double fraction, const std::vector<std::string>& after);
void clearProgress() noexcept;

/// "1,234,567".
std::string grouped(int64_t number);
double mebibytes(int64_t bytes);

}  // namespace trestle::cli
