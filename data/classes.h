// From the names of classes to their numbers.
#pragma once

#include "data/samples.h"

namespace trestle {

/// How many classes a label can tell apart. A single unit tells two.
int64_t classCount(const Field& label);

struct Numbering {
  /// Every class, by its number.
  std::vector<std::string> classes;
  /// The number of each name that was found.
  std::vector<int32_t> numbers;
};

/// Numbers the distinct names in a data set: as the field knows them, else as the ids that they spell, else
/// in sorted order. Throws InputError if they do not fit the field.
Numbering numberClasses(const std::vector<std::string>& found, const Field& label);

/// A label with one class for each sample: an id, or 0 or 1 for a single unit.
Column classColumn(const Field& label);
void writeClass(double number, const Column& column, std::span<std::byte> out);

/// The first few, quoted, and how many more there are.
std::string someOf(const std::vector<std::string>& names);

}  // namespace trestle
