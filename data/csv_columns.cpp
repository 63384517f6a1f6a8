#include "data/csv_columns.h"

#include <set>

#include "data/classes.h"

namespace trestle {
namespace {

using Strings = std::vector<std::string>;
using Columns = std::vector<size_t>;

std::string numberedName(size_t column) { return fmt::format("#{}", column + 1); }
int64_t filledCells(const CsvFile::Row& row) {
  return std::ranges::count(row.cells, false, &std::string_view::empty);
}

/// A first row is a header if it has no numbers, a word above a number, or a name that is looked for.
bool looksLikeHeader(const CsvFile::Row& first, const CsvFile::Row& second,
                     const std::set<std::string>& sought) {
  bool hasNumber = false;
  for (size_t i = 0; i < first.cells.size(); ++i) {
    const std::string_view cell = first.cells[i];
    hasNumber = hasNumber || cellNumber(cell);
    if (isWord(cell) && (sought.contains(toLower(cellText(cell))) ||
                         (i < second.cells.size() && cellNumber(second.cells[i]))))
      return true;
  }
  return !hasNumber;
}

/// As pandas names the columns of a bare array.
bool countsFromZero(const CsvFile::Row& row) {
  for (size_t i = 0, skipped = row.cells[0].empty() ? 1 : 0; i + skipped < row.cells.size(); ++i) {
    if (row.cells[i + skipped] != std::to_string(i)) return false;
  }
  return row.cells.size() > 2;
}

class Chooser {
 public:
  Chooser(const CsvFile& file, const ColumnKeys& keys, const std::vector<Field>& fields)
      : file_(file), keys_(keys) {
    for (const Field& field : fields) (field.role == Field::Role::input ? inputs_ : labels_).push_back(field);
    readHeader(fields);
    Columns ignored = resolve(keys.ignore);
    std::ranges::sort(ignored);
    for (size_t column = 0; column < layout_.names.size(); ++column) {
      // One with no name is the row index that pandas and R write.
      if (!layout_.names[column].empty() && !std::ranges::binary_search(ignored, column))
        usable_.push_back(column);
    }
  }

  TableLayout choose() && {
    const std::vector<Columns> labels = chooseLabels();
    std::set<size_t> taken;
    for (const Columns& columns : labels) taken.insert(columns.begin(), columns.end());
    std::erase_if(usable_, [&](size_t column) { return taken.contains(column); });
    layout_.columns = inputs_.empty() ? std::vector<Columns>{usable_} : chooseFeatures();
    layout_.columns.insert(layout_.columns.end(), labels.begin(), labels.end());
    return std::move(layout_);
  }

 private:
  void readHeader(const std::vector<Field>& fields) {
    CsvFile::Place place = layout_.firstRow = file_.begin();
    CsvFile::Row first;
    CsvFile::Row second;
    if (!file_.read(place, first)) throw InputError("{} is empty", file_.name());
    const CsvFile::Place afterFirst = place;
    if (!file_.read(place, second)) second = {};
    if (filledCells(first) == 1 && !first.cells[0].empty() && filledCells(second) > 1) {
      throw InputError("{}:{}: this row has one cell and the next has {}; remove any title above the table",
                       file_.name(), first.start.line, filledCells(second));
    }

    std::set<std::string> sought;
    for (const std::string& name : keys_.labels.valueOr({})) sought.insert(toLower(name));
    for (const Field& field : fields) {
      for (const std::string& name : field.known.columns) sought.insert(toLower(name));
    }
    hasHeader_ = keys_.header.valueOr(looksLikeHeader(first, second, sought));
    if (!keys_.header.has() && !hasHeader_ && countsFromZero(first))
      warn(fmt::format(
          "{}: the first row, 0, 1, 2 and so on, is taken as data; if it is not, set header = true",
          file_.name()));
    if (hasHeader_) layout_.firstRow = afterFirst;

    // Some programs end every row with a separator.
    while (first.cells.back().empty() &&
           (second.cells.size() < first.cells.size() || second.cells[first.cells.size() - 1].empty()))
      first.cells.pop_back();
    for (const std::string_view cell : first.cells) {
      const size_t column = layout_.names.size();
      byName_.emplace(toLower(layout_.names.emplace_back(hasHeader_ ? cellText(cell) : numberedName(column))),
                      column);
    }
  }

  /// Letter case matters only between columns that differ in nothing else.
  std::optional<size_t> named(const std::string& name) const {
    Columns alike;
    for (auto [entry, end] = byName_.equal_range(toLower(name)); entry != end; ++entry)
      alike.push_back(entry->second);
    if (alike.empty()) return std::nullopt;
    if (alike.size() > 1) std::erase_if(alike, [&](size_t column) { return layout_.names[column] != name; });
    if (alike.size() != 1) throw InputError("{} has several columns named '{}'", file_.name(), name);
    return alike[0];
  }

  /// By its name, else by its number from 1, or from -1 at the end.
  std::optional<size_t> find(const std::string& word) const {
    if (const std::optional<size_t> column = named(word)) return column;
    const int64_t width = std::ssize(layout_.names);
    const int64_t number = kinds::integer(-width, width).parse({"", word}).value_or(0);
    return number == 0 ? std::nullopt : std::optional<size_t>(number > 0 ? number - 1 : width + number);
  }

  Columns resolve(const ColumnKeys::List& key) const {
    Columns columns;
    for (const std::string& word : key.valueOr({})) {
      const size_t dots = find(word) ? std::string::npos : word.find("..");
      const auto end = [&](std::string_view text) {
        if (const std::optional<size_t> column = find(std::string(trim(text)))) return *column;
        const std::string hint = suggest(text, layout_.names);
        throw key.error(
            fmt::format("{} has no column '{}'; {}", file_.name(), text,
                        hint.starts_with("did you mean") && isWord(text)
                            ? hint
                            : fmt::format("they count from 1 to {}{}", layout_.names.size(),
                                          hasHeader_ ? ": " + someOf(layout_.names) : ", with no header")));
      };
      const size_t first = end(word.substr(0, dots));
      const size_t last = dots == std::string::npos ? first : end(word.substr(dots + 2));
      if (last < first) throw key.error(fmt::format("the range '{}' runs backwards", word));
      for (size_t column = first; column <= last; ++column) columns.push_back(column);
    }
    return columns;
  }

  /// The columns that the training set had; empty unless the file has them all, and then `lacking` names one.
  std::vector<Columns> knownColumns(const std::vector<Field>& fields, std::string& lacking) const {
    std::vector<Columns> all;
    for (const Field& field : fields) {
      if (field.known.columns.empty()) return {};
      Columns& columns = all.emplace_back();
      for (const std::string& name : field.known.columns) {
        std::optional<size_t> column = named(name);
        // Training may have had both "x" and "X".
        if (column && layout_.names[*column] != name &&
            std::ranges::count(field.known.columns, layout_.names[*column]) > 0)
          column.reset();
        if (!column && name.starts_with('#')) column = find(name.substr(1));
        if (!column) {
          if (hasHeader_ && field.keepsColumns && !name.starts_with('#')) lacking = name;
          return {};
        }
        columns.push_back(*column);
      }
    }
    return all;
  }

  InputError lacks(const std::string& name) const {
    return InputError("{} has no column '{}', which the model was trained with; it has {}", file_.name(),
                      name, someOf(layout_.names));
  }

  InputError misfit(const Columns& columns, const std::vector<Field>& fields,
                    const std::string& remedy) const {
    Strings names;
    Strings needed;
    for (const size_t column : columns) names.push_back(layout_.names[column]);
    for (const Field& field : fields) needed.push_back(toString(field));
    return InputError("{}: {} columns ({}) do not fit {}; {}", file_.name(), columns.size(), someOf(names),
                      join(needed, " and "),
                      layout_.names.size() == 1 ? "separate cells with commas, semicolons or tabs" : remedy);
  }

  /// Gives each field as many of the columns as `width` says, in order; nothing unless that uses them all.
  template <class Width>
  static std::vector<Columns> deal(const Columns& columns, const std::vector<Field>& fields,
                                   const Width& width) {
    std::vector<Columns> dealt;
    auto next = columns.begin();
    for (const Field& field : fields) {
      const int64_t count = width(field);
      if (count > columns.end() - next) return {};
      dealt.emplace_back(next, next + count);
      next += count;
    }
    return next == columns.end() ? dealt : std::vector<Columns>{};
  }

  static int64_t fullWidth(const Field& field) { return field.shape.count(); }
  static int64_t classWidth(const Field& field) {
    return field.shape.count() == field.shape[-1] ? 1 : fullWidth(field);
  }
  static int64_t usualWidth(const Field& field) {
    return field.role == Field::Role::classes ? classWidth(field) : fullWidth(field);
  }

  std::vector<Columns> chooseLabels() const {
    if (labels_.empty()) return {};
    Columns columns = resolve(keys_.labels);
    if (columns.empty()) {
      std::string lacking;
      if (auto known = knownColumns(labels_, lacking); !known.empty() && labels_[0].keepsColumns)
        return known;
      if (!lacking.empty()) throw lacks(lacking);
      int64_t count = 0;
      for (const Field& field : labels_) count += usualWidth(field);
      columns.assign(usable_.end() - std::min(count, std::ssize(usable_)), usable_.end());
      for (const size_t column : usable_) {
        if (count == 1 && toLower(layout_.names[column]) == "label") columns = {column};
      }
    }
    for (const auto width : {fullWidth, usualWidth, classWidth}) {
      if (auto dealt = deal(columns, labels_, width); !dealt.empty()) return dealt;
    }
    throw misfit(columns, labels_, "labels = takes a column for each value, or one that holds the class");
  }

  /// Each input of one value whose layer is named as a column takes that column. The rest are dealt in order.
  std::vector<Columns> dealFeatures(Columns columns) const {
    std::map<std::string, size_t> own;
    for (const Field& field : inputs_) {
      const auto found = std::ranges::find_if(
          columns, [&](size_t column) { return toLower(layout_.names[column]) == field.name; });
      if (found == columns.end() || field.shape.count() != 1) continue;
      own[field.name] = *found;
      columns.erase(found);
    }
    std::vector<Columns> dealt = deal(columns, inputs_, [&](const Field& field) {
      return own.contains(field.name) ? 0 : fullWidth(field);
    });
    for (size_t i = 0; i < dealt.size(); ++i) {
      if (dealt[i].empty()) dealt[i] = {own.at(inputs_[i].name)};
    }
    return dealt;
  }

  std::vector<Columns> chooseFeatures() const {
    std::string lacking;
    std::vector<Columns> known = knownColumns(inputs_, lacking);
    Columns flat;
    for (const Columns& columns : known) flat.insert(flat.end(), columns.begin(), columns.end());
    const Columns columns = keys_.features.has() ? resolve(keys_.features) : usable_;
    const bool byName = !known.empty() && !inputs_[0].known.columns[0].starts_with('#');
    const bool fits = !known.empty() && deal(flat, inputs_, fullWidth) == known;
    // The weights expect the training set's order, wherever the columns are now.
    if (fits && byName &&
        (inputs_[0].keepsColumns ||
         std::set(flat.begin(), flat.end()) == std::set(columns.begin(), columns.end())))
      return known;
    if (fits && inputs_[0].keepsColumns && !keys_.features.has() &&
        std::ranges::all_of(flat,
                            [&](size_t column) { return std::ranges::binary_search(usable_, column); })) {
      return known;
    }
    if (!lacking.empty() && !keys_.features.has()) throw lacks(lacking);
    if (auto dealt = dealFeatures(columns); !dealt.empty()) return dealt;
    throw misfit(columns, inputs_,
                 labels_.empty() ? "give just those, or a header with the names that they had in training"
                                 : "choose them with features = or ignore =, or change input_shape");
  }

  const CsvFile& file_;
  const ColumnKeys& keys_;
  std::vector<Field> inputs_;
  std::vector<Field> labels_;
  TableLayout layout_;
  bool hasHeader_ = false;
  /// In lower case.
  std::multimap<std::string, size_t> byName_;
  /// In rising order.
  Columns usable_;
};

}  // namespace

ColumnKeys::ColumnKeys(Configurable* owner)
    : header(owner, "header", unset, "Whether the first row names the columns. By default, if it looks so.",
             kinds::boolean()),
      labels(owner, "labels", unset,
             "Columns by name, by number from 1, or as FIRST..LAST. By default the one named label, else the "
             "last.",
             Dataset::words()),
      features(owner, "features", unset, "The columns of the inputs, in order. By default all the others.",
               Dataset::words()),
      ignore(owner, "ignore", unset, "Columns to leave out.", Dataset::words()) {}

std::string TableLayout::describe(size_t column) const {
  const bool unnamed = column >= names.size() || names[column] == numberedName(column);
  return fmt::format("column {}{}", column + 1, unnamed ? "" : fmt::format(" ('{}')", names[column]));
}

TableLayout layOutTable(const CsvFile& file, const ColumnKeys& keys, const std::vector<Field>& fields) {
  return Chooser(file, keys, fields).choose();
}

TableLayout surveyTable(const CsvFile& file, const std::string& label) {
  Section section{"train_set"};
  if (!label.empty()) section.set({"labels", label});
  Configurable owner;
  const ColumnKeys keys(&owner);
  owner.configure(section);
  return layOutTable(file, keys, {{"output", {1, 1, 1}, Field::Role::values}});
}

}  // namespace trestle
