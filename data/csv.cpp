// A table with a row for each sample.
#include <cfloat>
#include <cmath>
#include <cstring>
#include <set>

#include "data/classes.h"
#include "data/csv_columns.h"
#include "data/fit.h"
#include "engine/system.h"

namespace trestle {
namespace {

using Row = CsvFile::Row;

bool isProbability(std::optional<double> value) { return value >= 0 && value <= 1; }
bool holdsOnlyIds(const Field& field) { return field.idCount > 0 && !field.partlyIds; }

/// Whether 1,234 or 1.234 could as well mean a thousand and more.
bool mayGroupThousands(std::string_view cell, char mark) {
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const size_t place = cell.find(mark);
  return place >= 1 && place <= 3 && cell.size() == place + 4 && cell[0] != '0';
}

/// A label of one column that holds classes. Each distinct cell has a code, in the order of appearance.
struct ClassLabel {
  std::set<std::string, std::less<>> known;
  std::map<std::string, int32_t> codes;
  std::vector<std::string> found;
  bool onlyProbabilities = true;
  std::vector<int32_t> codeOfRow;
  std::vector<double> valueOfCode;
};

/// The ids of the words in an input's columns.
using Vocabulary = std::map<std::string, int32_t>;

/// Checks every cell once, and keeps the first rows as numbers. The others are read again when they are
/// needed.
class Table {
 public:
  Table(const std::filesystem::path& path, const ColumnKeys& keys, const std::vector<Field>& fields,
        int64_t cacheBytes)
      : file_(path), fields_(fields), layout_(layOutTable(file_, keys, fields)), names_(fields.size()) {
    for (size_t i = 0; i < fields.size(); ++i) {
      for (const size_t column : layout_.columns[i]) names_[i].columns.push_back(layout_.names[column]);
      const bool isClass = fields[i].role != Field::Role::input && layout_.columns[i].size() == 1 &&
                           (fields[i].shape[-1] > 1 || fields[i].role == Field::Role::binary);
      columns_.push_back(isClass ? classColumn(fields[i]) : Column::of(fields[i], Column::Encoding::plain));
      offsets_.push_back(width_);
      if (holdsWords(i)) {
        Vocabulary& vocabulary = vocabularies_[i];
        names_[i].classes = fields[i].known.classes;
        for (int32_t id = 0; const std::string& word : names_[i].classes) vocabulary[word] = id++;
      }
      if (isClass) {
        classLabels_[i].known = {fields[i].known.classes.begin(), fields[i].known.classes.end()};
      } else {
        width_ += fields[i].shape.count();
      }
    }
    scan(cacheBytes / static_cast<int64_t>(sizeof(float)) / width_);
    for (auto& [i, label] : classLabels_) number(label, i);
  }

  int64_t size() const { return std::ssize(rows_); }
  bool isCached() const { return std::ssize(cache_) == size() * width_; }
  const std::vector<Column>& columns() const { return columns_; }
  const std::vector<Names>& names() const { return names_; }
  std::string placeOf(int64_t index) const { return fmt::format("{}:{}", file_.name(), rows_[index].line); }

  void copy(int64_t index, size_t field, std::span<std::byte> out) const {
    if (const auto label = classLabels_.find(field); label != classLabels_.end()) {
      writeClass(label->second.valueOfCode[label->second.codeOfRow[index]], columns_[field], out);
    } else if (index * width_ < std::ssize(cache_)) {
      std::memcpy(out.data(), &cache_[(index * width_) + offsets_[field]], out.size());
    } else {
      Row row;
      CsvFile::Place place = rows_[index];
      file_.read(place, row);
      std::vector<float> values;
      appendValues(row, {}, field, values);
      std::memcpy(out.data(), values.data(), out.size());
    }
  }

 private:
  InputError error(const Row& row, size_t column, const std::string& problem) const {
    return InputError("{}:{}: {} {}", file_.name(), row.start.line, layout_.describe(column), problem);
  }

  static std::string_view cellOf(const Row& row, size_t column) {
    return column < row.cells.size() ? row.cells[column] : "";
  }

  InputError missing(const Row& row, size_t column) const {
    const std::string_view cell = cellOf(row, column);
    return error(row, column,
                 fmt::format("has no value{}; fill it in or remove the row",
                             cell.empty() ? "" : fmt::format(" ('{}')", cell)));
  }

  /// In training the first row decides, so that a slip among numbers is not taken for a word.
  bool holdsWords(size_t index) const {
    const Field& field = fields_[index];
    if (!holdsOnlyIds(field) || !field.takesWords) return false;
    if (field.keepsClasses) return !field.known.classes.empty();
    Row row;
    CsvFile::Place place = layout_.firstRow;
    return file_.read(place, row) && std::ranges::any_of(layout_.columns[index], [&](size_t column) {
             return isWord(cellOf(row, column));
           });
  }

  /// Gives each new word the next id.
  void noteWords(const Row& row, size_t index, Vocabulary& vocabulary) {
    const Field& field = fields_[index];
    std::vector<std::string>& words = names_[index].classes;
    for (const size_t column : layout_.columns[index]) {
      const std::string word = cellText(cellOf(row, column));
      if (word.empty()) throw missing(row, column);
      if (!vocabulary.try_emplace(word, words.size()).second) continue;
      if (field.keepsClasses) {
        throw error(
            row, column,
            fmt::format("holds '{:.60}', which the training set did not; it had {}", word, someOf(words)));
      }
      if (std::ssize(words) >= field.idCount) {
        throw error(row, column,
                    fmt::format("holds '{:.60}', but {}, has no id left after {} other words; raise in_dim",
                                word, toString(field), words.size()));
      }
      words.push_back(word);
    }
  }

  double truthIn(const Row& row, size_t column) const {
    const std::string_view cell = cellOf(row, column);
    if (isMissing(cell)) throw missing(row, column);
    const std::string word = toLower(cell);
    if (word == "true" || word == "false") return word == "true" ? 1 : 0;
    throw error(row, column,
                fmt::format("holds '{:.60}', which is not a number; correct it, leave the column out with "
                            "ignore =, or give it to an embedding",
                            cell));
  }

  /// `numbers` has numberOrNan of each cell, or is empty.
  void appendValues(const Row& row, std::span<const double> numbers, size_t index,
                    std::vector<float>& values) const {
    const Field& field = fields_[index];
    if (const auto vocabulary = vocabularies_.find(index); vocabulary != vocabularies_.end()) {
      for (const size_t column : layout_.columns[index])
        values.push_back(static_cast<float>(vocabulary->second.at(cellText(row.cells[column]))));
      return;
    }
    const bool probabilities = takesProbabilities(field);
    for (const size_t column : layout_.columns[index]) {
      const double number = column < numbers.size() ? numbers[column] : numberOrNan(cellOf(row, column));
      const double value = std::isnan(number) ? truthIn(row, column) : number;
      const auto misfit = [&](const std::string& wanted) {
        return error(row, column, fmt::format("holds {}, but {}, takes {}", value, toString(field), wanted));
      };
      if (std::abs(value) > FLT_MAX) throw misfit("32-bit floats");
      if (probabilities && !isProbability(value)) throw misfit("values from 0 to 1");
      if (holdsOnlyIds(field) &&
          (value < 0 || value >= static_cast<double>(field.idCount) || value != std::floor(value)))
        throw misfit(fmt::format("ids from 0 to {}", field.idCount - 1));
      values.push_back(static_cast<float>(value));
    }
  }

  void noteClass(const Row& row, size_t index, ClassLabel& label) const {
    const Field& field = fields_[index];
    const size_t column = layout_.columns[index][0];
    const std::string_view cell = cellOf(row, column);
    const bool known = label.known.contains(cell);
    if (isMissing(cell) && !known) throw missing(row, column);
    const std::optional<double> value = known ? std::nullopt : cellNumber(cell);
    // 1 and 1.0 are one class, but 007 may be a name.
    const auto [entry, isNew] =
        label.codes.try_emplace(value ? fmt::format("{}", *value + 0.0) : cellText(cell), label.found.size());
    label.codeOfRow.push_back(entry->second);
    if (!isNew) return;
    label.onlyProbabilities =
        label.onlyProbabilities && field.shape[-1] == 1 && isProbability(cellNumber(cell));
    if (std::ssize(label.found) >= classCount(field) && !label.onlyProbabilities) {
      throw error(row, column,
                  fmt::format("holds '{:.60}', but {}, is for {} classes, and there are already {}", cell,
                              toString(field), classCount(field), someOf(label.found)));
    }
    label.found.push_back(entry->first);
  }

  void number(ClassLabel& label, size_t index) {
    if (label.onlyProbabilities) {
      for (const std::string& name : label.found) label.valueOfCode.push_back(*cellNumber(name));
      if (std::ranges::any_of(label.valueOfCode, [](double value) { return value != 0 && value != 1; }))
        return;
    }
    const Numbering numbering =
        namingFile(file_.name(), [&] { return numberClasses(label.found, fields_[index]); });
    label.valueOfCode.assign(numbering.numbers.begin(), numbering.numbers.end());
    names_[index].classes = numbering.classes;
    if (label.found.size() == 1 && !fields_[index].keepsColumns) {
      warn(fmt::format("{}: every row has the same class in {}; choose the column with labels =",
                       file_.name(), layout_.describe(layout_.columns[index][0])));
    }
  }

  /// A comma or a point can also group thousands. Read as a decimal mark, it would give a wrong number.
  void noteMarks(const Row& row, size_t field) {
    const auto isNews = [&](char mark) {
      return (doubt_ || mark != decimalMark_) && file_.mayHold(row, mark);
    };
    if (!isNews('.') && !isNews(',')) return;
    for (const size_t column : layout_.columns[field]) {
      const std::string_view cell = row.cells[column];
      const auto* place = std::ranges::find_if(cell, [](char each) { return each == '.' || each == ','; });
      if (place == cell.end()) continue;
      const char mark = *place;
      if (decimalMark_ == mark) {
        if (doubt_ && !mayGroupThousands(cell, mark)) doubt_.reset();
        continue;
      }
      const auto unclear = [&](const std::string& reason) {
        return error(
            row, column,
            fmt::format("holds '{}', {}; save numbers without separators for thousands", cell, reason));
      };
      if (decimalMark_ != 0) throw unclear("but earlier numbers have the other decimal mark");
      decimalMark_ = mark;
      // Semicolons come from the countries that write a decimal comma.
      if (mark != (file_.separator() == ';' ? ',' : '.') && mayGroupThousands(cell, mark))
        doubt_ = unclear(fmt::format("whose '{}' may or may not be a decimal mark", mark));
    }
  }

  /// Only a warning, since a sample may have such a name.
  void warnOfTotals() const {
    Row row;
    CsvFile::Place place = rows_.back();
    file_.read(place, row);
    const std::string word = toLower(*std::ranges::find_if_not(row.cells, &std::string_view::empty));
    if (word != "total" && word != "totals" && word != "grand total" && word != "sum") return;
    warn(fmt::format("{}: the last row is taken as a sample; if it holds totals, remove it",
                     placeOf(size() - 1)));
  }

  void scan(int64_t cachedRows) {
    std::vector<float> values;
    // A cell takes two bytes or more. Pages that are never filled cost nothing.
    const int64_t mostRows = (file_.bytes() / (2 * std::ssize(layout_.names))) + 1;
    os::reserve(cache_, std::min(cachedRows, mostRows) * width_);
    file_.forEachRow(layout_.firstRow, [&](const Row& row, std::span<const double> numbers) {
      for (size_t column = layout_.names.size(); column < row.cells.size(); ++column) {
        if (!row.cells[column].empty())
          throw error(
              row, column,
              fmt::format("is past the {} of the first row; is a quote missing?", layout_.names.size()));
      }
      values.clear();
      for (size_t i = 0; i < fields_.size(); ++i) {
        if (const auto label = classLabels_.find(i); label != classLabels_.end()) {
          noteClass(row, i, label->second);
        } else if (const auto vocabulary = vocabularies_.find(i); vocabulary != vocabularies_.end()) {
          noteWords(row, i, vocabulary->second);
          appendValues(row, numbers, i, values);
        } else {
          appendValues(row, numbers, i, values);
          noteMarks(row, i);
        }
      }
      if (size() < cachedRows) cache_.insert(cache_.end(), values.begin(), values.end());
      rows_.push_back(row.start);
    });
    if (doubt_ && decimalMark_ == ',') throw InputError(*doubt_);
    if (doubt_) warn(doubt_->what());  // Programs write such files too.
    if (rows_.empty()) throw InputError("{} has a header but no rows", file_.name());
    warnOfTotals();
  }

  CsvFile file_;
  std::vector<Field> fields_;
  TableLayout layout_;
  std::vector<Names> names_;
  std::vector<Column> columns_;
  std::map<size_t, ClassLabel> classLabels_;
  std::map<size_t, Vocabulary> vocabularies_;
  std::vector<CsvFile::Place> rows_;
  /// A cached row has `width_` values, and each field that is not a class starts at its offset.
  std::vector<float> cache_;
  std::vector<int64_t> offsets_;
  int64_t width_ = 0;
  char decimalMark_ = 0;
  std::optional<InputError> doubt_;
};

class TableSamples final : public Samples {
 public:
  explicit TableSamples(std::unique_ptr<const Table> table)
      : Samples(table->size(), table->columns()), table_(std::move(table)) {
    names = table_->names();
  }

  bool isSlow() const override { return !table_->isCached(); }
  std::string placeOf(int64_t index) const override { return table_->placeOf(index); }

 private:
  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    table_->copy(index, column, out);
  }

  std::unique_ptr<const Table> table_;
};

class CsvDataset final : public Dataset {
 public:
  bool hasNames() const override { return true; }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    return std::make_unique<TableSamples>(std::make_unique<const Table>(*path_, keys_, fields, cacheBytes()));
  }

 private:
  Property<std::filesystem::path> path_{this, "path", required, "The table. It may be larger than memory.",
                                        kinds::inputPath()};
  ColumnKeys keys_{this};
};

const bool registered =
    datasetTypes().add<CsvDataset>("csv",
                                   "A table with a row for each sample. Features are numbers, or words for "
                                   "an embedding. Classes are numbers or text.");

}  // namespace
}  // namespace trestle
