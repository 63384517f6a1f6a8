// Which columns of a table feed which of a model's fields.
#pragma once

#include "data/dataset.h"
#include "formats/csv.h"

namespace trestle {

/// The keys of a csv data set that choose its columns.
struct ColumnKeys {
  using List = Property<std::vector<std::string>>;
  explicit ColumnKeys(Configurable* owner);

  Property<bool> header;
  List labels;
  List features;
  List ignore;
};

struct TableLayout {
  /// From the header, or "#1", "#2" and so on without one.
  std::vector<std::string> names;
  CsvFile::Place firstRow;
  /// For each field.
  std::vector<std::vector<size_t>> columns;

  /// "column 3 ('age')".
  std::string describe(size_t column) const;
};

/// Throws InputError unless the columns fit the fields.
TableLayout layOutTable(const CsvFile& file, const ColumnKeys& keys, const std::vector<Field>& fields);
/// Before there is a model: the columns are all that could be features, and then the one of the label.
TableLayout surveyTable(const CsvFile& file, const std::string& label);

}  // namespace trestle
