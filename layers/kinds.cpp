// The parsers behind properties. None follows the host program's locale.
#include <algorithm>
#include <charconv>

#include "layers/property.h"

namespace trestle::kinds {
namespace {

/// nntrainer allows square brackets around a list, and drops them.
std::string_view unwrap(std::string_view text) {
  while (text.starts_with('[')) text = trim(text.substr(1));
  while (text.ends_with(']')) text = trim(text.substr(0, text.size() - 1));
  return text;
}

template <class T>
std::optional<T> parseNumber(std::string_view text) {
  text = unwrap(text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const char* last = std::to_address(text.end());
  const auto [end, failure] = std::from_chars(std::to_address(text.begin()), last, value);
  return failure == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

std::optional<Dims> parseSizes(std::string_view text, char separator, int64_t low, size_t most) {
  const std::vector<std::string> pieces = split(text, separator);
  if (pieces.size() > most) return std::nullopt;
  Dims sizes;
  for (const std::string& piece : pieces) {
    const std::optional<int64_t> size = parseNumber<int64_t>(piece);
    if (!size || *size < low || *size > INT32_MAX) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

}  // namespace

Kind<bool> boolean() {
  return {"true or false", [](const Setting& setting) -> std::optional<bool> {
            const std::string text = toLower(setting.value);
            if (text != "true" && text != "false") return std::nullopt;
            return text == "true";
          }};
}

Kind<int64_t> integer(int64_t low, int64_t high) {
  return {high == largest ? fmt::format("a whole number, at least {}", low)
                          : fmt::format("a whole number from {} to {}", low, high),
          [=](const Setting& setting) -> std::optional<int64_t> {
            const std::optional<int64_t> value = parseNumber<int64_t>(setting.value);
            if (value > high && high == largest) throw InputError("too large; the limit is 2^40");
            return value >= low && value <= high ? value : std::nullopt;
          }};
}

Kind<double> number(double low, double high, Ends ends) {
  const bool withLow = ends == Ends::both || ends == Ends::low;
  const bool withHigh = ends == Ends::both || ends == Ends::high;
  std::string expected = "a number";
  if (low > -unbounded) expected += fmt::format(", {} {}", withLow ? "at least" : "above", low);
  if (high < unbounded) expected += fmt::format(", {} {}", withHigh ? "at most" : "below", high);
  return {expected, [=](const Setting& setting) -> std::optional<double> {
            const std::optional<double> value = parseNumber<double>(setting.value);
            if (!value && setting.value.find(',') != std::string::npos) {
              throw InputError("expected one number, with a point and no commas, as in 0.5");
            }
            const bool inside =
                (withLow ? value >= low : value > low) && (withHigh ? value <= high : value < high);
            return inside ? value : std::nullopt;
          }};
}

Kind<std::string> name() {
  return {"a name", [](const Setting& setting) -> std::optional<std::string> {
            const std::string_view text = unwrap(setting.value);
            return text.empty() ? std::nullopt : std::optional(toLower(text));
          }};
}

Kind<std::string> oneOf(std::vector<std::string> choices) {
  std::string expected = "one of " + join(choices);
  return {std::move(expected), [choices = std::move(choices)](const Setting& setting) {
            std::string text = toLower(setting.value);
            if (std::ranges::find(choices, text) == choices.end())
              throw InputError("{}", suggest(text, choices));
            return std::optional(std::move(text));
          }};
}

Kind<std::string> tensorType(std::vector<std::string> choices) {
  Kind<std::string> kind = oneOf(std::move(choices));
  kind.parse = [plain = kind](const Setting& setting) {
    for (const char* start : {"qint", "uint", "bcq", "q4_", "q6_"}) {
      if (toLower(setting.value).starts_with(start))
        throw InputError("integer-quantised weights are not supported; expected {}", plain.expected);
    }
    return plain.parse(setting);
  };
  return kind;
}

Kind<Dims> shape() {
  return {"a shape such as 3:32:32 (channels:height:width)",
          [](const Setting& setting) -> std::optional<Dims> {
            const std::optional<Dims> sizes = parseSizes(setting.value, ':', 1, 4);
            if (!sizes) return std::nullopt;
            Dims shape{1, 1, 1};
            for (int axis = -std::min(sizes->size(), 3); axis < 0; ++axis) shape[axis] = (*sizes)[axis];
            if (shape.count() > largest) throw InputError("too large; a sample has at most 2^40 values");
            return shape;
          }};
}

Kind<Dims> pair(int64_t low) {
  return {fmt::format("two whole numbers as height,width, each at least {}", low),
          [=](const Setting& setting) -> std::optional<Dims> {
            const std::optional<Dims> sizes = parseSizes(setting.value, ',', low, 2);
            return sizes && sizes->size() == 2 ? sizes : std::nullopt;
          }};
}

Kind<std::filesystem::path> outputPath() {
  return {"a path",
          [](const Setting& setting) { return std::optional(setting.origin.folder / setting.value); }};
}

Kind<std::filesystem::path> inputPath() {
  return {"a path", [](const Setting& setting) {
            const std::filesystem::path beside = setting.origin.folder / setting.value;
            std::error_code ignored;
            const bool here =
                !std::filesystem::exists(beside, ignored) && std::filesystem::exists(setting.value, ignored);
            return std::optional(here ? std::filesystem::path(setting.value) : beside);
          }};
}

}  // namespace trestle::kinds
