#include "data/classes.h"

#include <cstring>
#include <map>

#include "formats/csv.h"

namespace trestle {
namespace {

using Strings = std::vector<std::string>;

bool isNumber(const std::string& name) { return cellNumber(name).has_value(); }

/// -1 unless the name is a whole number from 0, written in the plainest way.
int32_t idIn(const std::string& name) {
  const double value = cellNumber(name).value_or(-1);
  const int32_t id = value >= 0 && value <= INT32_MAX ? static_cast<int32_t>(value) : -1;
  return std::to_string(id) == name ? id : -1;
}

/// -1 for a name that is not among the classes.
Numbering lookUp(const Strings& found, const Strings& classes) {
  std::map<std::string_view, int32_t> numbers;
  for (int32_t number = 0; const std::string& name : classes) numbers[name] = number++;
  Numbering numbering{classes};
  for (const std::string& name : found)
    numbering.numbers.push_back(numbers.contains(name) ? numbers[name] : -1);
  return numbering;
}

Strings sorted(Strings names) {
  std::ranges::sort(names);
  if (std::ranges::all_of(names, isNumber))
    std::ranges::stable_sort(names, {}, [](const std::string& name) { return *cellNumber(name); });
  return names;
}

}  // namespace

int64_t classCount(const Field& label) { return std::max<int64_t>(label.shape[-1], 2); }

Numbering numberClasses(const Strings& found, const Field& label) {
  const int64_t count = classCount(label);
  const Strings& known = label.known.classes;
  Numbering numbering = lookUp(found, known);
  const auto unknown = std::ranges::find(numbering.numbers, -1);
  if (unknown == numbering.numbers.end()) return numbering;

  const bool bound = label.keepsClasses && !known.empty();
  const bool ids = std::ranges::all_of(
      found, [&](const std::string& name) { return idIn(name) >= 0 && idIn(name) < count; });
  if (ids && !(bound && std::ranges::any_of(known, isNumber))) {
    std::ranges::transform(found, numbering.numbers.begin(), idIn);
    if (bound) return numbering;
    numbering.classes.clear();
    for (int64_t id = 0; id < count; ++id) numbering.classes.push_back(std::to_string(id));
    return numbering;
  }
  if (bound) {
    throw InputError("the class '{}' is not one of the model's: {}",
                     found[unknown - numbering.numbers.begin()], someOf(known));
  }
  const Strings classes = sorted(found);
  if (std::ssize(classes) != count) {
    const std::string problem = fmt::format("there are {} classes ({}), but {}, is for {}", classes.size(),
                                            someOf(classes), toString(label), count);
    // With a class missing, sorting would not give the numbers that training used.
    if (std::ssize(classes) > count || label.keepsClasses)
      throw InputError("{}; give that layer a unit for each, or list them all with classes =", problem);
    warn(problem);
  }
  return lookUp(found, classes);
}

Column classColumn(const Field& label) {
  return Column::of(label, label.shape[-1] > 1 ? Column::Encoding::classIds : Column::Encoding::plain);
}

void writeClass(double number, const Column& column, std::span<std::byte> out) {
  const auto id = static_cast<int32_t>(number);
  const auto value = static_cast<float>(number);
  std::memcpy(out.data(), column.dtype == DType::i32 ? static_cast<const void*>(&id) : &value, sizeof id);
}

std::string someOf(const Strings& names) {
  constexpr size_t shown = 8;
  Strings quoted;
  for (size_t i = 0; i < std::min(names.size(), shown); ++i)
    quoted.push_back(fmt::format("'{:.60}'", names[i]));
  return join(quoted) + (names.size() > shown ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace trestle
