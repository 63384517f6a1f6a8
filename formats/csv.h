// Tables as spreadsheets and programs save them: commas, semicolons, tabs or bars between cells, any line
// ending, quotes, and perhaps a byte order mark.
#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "formats/file.h"

namespace trestle {

/// Read from disk as needed. Any number of threads may read rows.
class CsvFile {
 public:
  struct Place {
    int64_t offset = 0;
    int64_t line = 1;
  };
  struct Row {
    Place start;
    /// All of it, as the file has it.
    std::string_view text;
    /// Without the spaces and quotes around them. A quote inside is still doubled: see cellText.
    std::vector<std::string_view> cells;
  };
  using Visit = std::function<void(const Row&, std::span<const double>)>;

  explicit CsvFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  int64_t bytes() const { return std::ssize(file_.text()); }
  char separator() const { return separator_; }
  Place begin() const { return begin_; }
  /// Reads the next row that is not blank, and moves `place` past it. False at the end.
  bool read(Place& place, Row& row) const;
  /// Visits the rows from `place` on, in order, each with numberOrNan of its cells. Another thread works
  /// those out ahead, which is half of the work.
  void forEachRow(Place place, const Visit& visit) const;
  /// False only if no cell has the letter. It is much quicker than a look at each.
  bool mayHold(const Row& row, char letter) const {
    return row.text.find(letter == separator_ ? '"' : letter) != std::string_view::npos;
  }

 private:
  std::string_view readQuoted(Place& place) const;
  void chooseSeparator();

  std::string name_;
  MappedFile file_;
  Place begin_;
  char separator_ = ',';
};

/// .csv, .tsv or .txt, in either case.
bool hasTableEnding(const std::filesystem::path& path);

/// With single quotes for doubled ones, and accents composed.
std::string cellText(std::string_view cell);
/// A finite number, with a decimal point or comma; else NaN.
double numberOrNan(std::string_view cell);
/// Inline, since GCC returns an optional through memory in a way that stalls the processor.
inline std::optional<double> cellNumber(std::string_view cell) {
  const double value = numberOrNan(cell);
  return std::isnan(value) ? std::nullopt : std::optional(value);
}
/// Whether the cell is empty, or holds one of the usual marks for "no value", such as NA.
bool isMissing(std::string_view cell);
/// Neither a number nor missing.
bool isWord(std::string_view cell);

}  // namespace trestle
