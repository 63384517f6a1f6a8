#include "formats/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <future>

#include "formats/description.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

constexpr size_t mostCells = size_t{1} << 22;

bool endsLine(char letter) { return letter == '\n' || letter == '\r'; }

/// CR LF is one line break, counted at the LF.
bool breaksLine(std::string_view text, size_t at) {
  return text[at] == '\n' || (text[at] == '\r' && !text.substr(at).starts_with("\r\n"));
}

double parseNumber(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const char* last = std::to_address(text.end());
  const auto [end, failure] = std::from_chars(std::to_address(text.begin()), last, value);
  return failure == std::errc() && end == last && std::isfinite(value) ? value : NAN;
}

/// The next rows of a file, and the numbers in their cells.
class Block {
 public:
  void refill(const CsvFile& file, CsvFile::Place& place) {
    constexpr int64_t blockBytes = 256 << 10;
    // Rows keep the room for their cells, unless uneven ones have made that add up.
    size_t room = 0;
    for (const CsvFile::Row& row : rows_) room += row.cells.capacity();
    if (room > 4 * blockBytes) rows_.clear();
    count_ = 0;
    try {
      for (const int64_t end = place.offset + blockBytes; place.offset < end; ++count_) {
        if (count_ == rows_.size()) rows_.emplace_back();
        if (!file.read(place, rows_[count_])) break;
      }
    } catch (const InputError&) {
      failure_ = std::current_exception();
      place.offset = file.bytes();
    }
    using enum std::launch;
    converted_ = std::async(place.offset < file.bytes() ? async | deferred : deferred, [this] {
      numbers_.clear();
      for (const CsvFile::Row& row : std::span(rows_).first(count_))
        std::ranges::transform(row.cells, std::back_inserter(numbers_), numberOrNan);
    });
  }

  /// False if the file had no more rows.
  bool visitRows(const CsvFile::Visit& visit) {
    converted_.get();
    std::span<const double> numbers = numbers_;
    for (const CsvFile::Row& row : std::span(rows_).first(count_)) {
      visit(row, numbers.first(row.cells.size()));
      numbers = numbers.subspan(row.cells.size());
    }
    if (failure_) std::rethrow_exception(failure_);
    return count_ > 0;
  }

 private:
  std::vector<CsvFile::Row> rows_;
  size_t count_ = 0;
  std::vector<double> numbers_;
  /// It waits for the rows before it, so that the first fault in the file is the one reported.
  std::exception_ptr failure_;
  /// Last, so that its thread ends before the rest goes.
  std::future<void> converted_;
};

}  // namespace

CsvFile::CsvFile(const std::filesystem::path& path) : name_(path.string()), file_(path) {
  const std::string_view text = file_.text();
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    throw InputError("{} is UTF-16 text; save it as CSV UTF-8", name_);
  if (text.starts_with("\x1f\x8b")) throw InputError("{} is compressed; unpack it first", name_);
  if (text.substr(0, 4096).find('\0') != std::string_view::npos)
    throw InputError("{} is not text; if it is a workbook, save it as CSV UTF-8", name_);
  if (text.starts_with("\xef\xbb\xbf")) begin_.offset = 3;
  // Excel's own way to name the separator.
  const std::string_view first = text.substr(begin_.offset, 6);
  if (first.size() == 6 && first.starts_with("sep=") && endsLine(first[5])) {
    separator_ = first[4];
    begin_.offset += 5;
  } else {
    chooseSeparator();
  }
}

/// The first candidate that gives two rows the same number of cells, else the one that splits the first row
/// most. The comma comes last, since it may be the decimal mark.
void CsvFile::chooseSeparator() {
  std::pair<size_t, char> best{1, ','};
  for (const char candidate : {'\t', ';', '|', ','}) {
    separator_ = candidate;
    Place place = begin_;
    Row row;
    try {
      const size_t width = read(place, row) ? row.cells.size() : 0;
      if (width > best.first) best = {width, candidate};
      if (width > 1 && (!read(place, row) || row.cells.size() == width)) return;
    } catch (const InputError&) {
      continue;  // Quotes that do not end at this separator.
    }
  }
  separator_ = best.second;
}

std::string_view CsvFile::readQuoted(Place& place) const {
  const std::string_view text = file_.text();
  const int64_t line = place.line;
  const size_t first = place.offset + 1;
  size_t at = first;
  for (; at < text.size(); ++at) {
    if (text.substr(at).starts_with("\"\"")) {
      ++at;
    } else if (text[at] == '"') {
      break;
    } else if (breaksLine(text, at)) {
      ++place.line;
    }
  }
  const size_t end = std::min(text.find_first_not_of(' ', at + 1), text.size());
  if (at == text.size() || (end < text.size() && text[end] != separator_ && !endsLine(text[end])))
    throw InputError("{}:{}: a quote opens a cell, but does not close at its end", name_, line);
  place.offset = static_cast<int64_t>(end);
  return trim(text.substr(first, at - first));
}

bool CsvFile::read(Place& place, Row& row) const {
  const std::string_view text = file_.text();
  const int64_t size = std::ssize(text);
  // Copies, which the compiler can keep in registers.
  const char separator = separator_;
  int64_t at = place.offset;
  while (at < size) {
    row.start = place;
    row.cells.clear();
    do {
      if (row.cells.size() == mostCells)
        throw InputError("{}:{}: a row has at most {} cells", name_, place.line, mostCells);
      while (at < size && text[at] == ' ') ++at;
      if (at < size && text[at] == '"') {
        place.offset = at;
        row.cells.push_back(readQuoted(place));
        at = place.offset;
        continue;
      }
      const int64_t first = at;
      while (at < size && text[at] != separator && !endsLine(text[at])) ++at;
      std::string_view& cell = row.cells.emplace_back(text.data() + first, at - first);
      if (at > first && text[at - 1] <= ' ') cell = trim(cell);
    } while (at < size && text[at++] == separator);
    place.offset = at;
    row.text = text.substr(row.start.offset, at - row.start.offset);
    if (breaksLine(text, at - 1)) ++place.line;
    if (!std::ranges::all_of(row.cells, &std::string_view::empty)) return true;
  }
  return false;
}

void CsvFile::forEachRow(Place place, const Visit& visit) const {
  std::array<Block, 3> blocks;
  for (Block& block : blocks) block.refill(*this, place);
  for (size_t turn = 0; blocks[turn].visitRows(visit); turn = (turn + 1) % blocks.size())
    blocks[turn].refill(*this, place);
}

bool hasTableEnding(const std::filesystem::path& path) {
  const std::string ending = endingOf(path);
  return ending == ".csv" || ending == ".tsv" || ending == ".txt";
}

std::string cellText(std::string_view cell) {
  std::string text;
  for (size_t at = 0; at < cell.size(); at += cell.substr(at).starts_with("\"\"") ? 2 : 1) text += cell[at];
  return composeName(std::move(text));
}

double numberOrNan(std::string_view cell) {
  const double value = parseNumber(cell);
  const size_t comma = std::isnan(value) ? cell.find(',') : std::string_view::npos;
  return comma == std::string_view::npos ? value : parseNumber(std::string(cell).replace(comma, 1, "."));
}

bool isMissing(std::string_view cell) {
  constexpr std::array<std::string_view, 8> marks{"", "?", "NA", "N/A", "#N/A", "NaN", "nan", "NULL"};
  return std::ranges::find(marks, cell) != marks.end();
}

bool isWord(std::string_view cell) { return !isMissing(cell) && !cellNumber(cell); }

}  // namespace trestle
