#include "formats/json_limits.h"

#include "graph/error.h"

namespace trestle {
namespace {

constexpr int64_t deepest = 256;

/// The quote that closes the string which opens at `at`, or else the end.
size_t endOfString(std::string_view text, size_t at) {
  while ((at = text.find('"', at + 1)) != std::string_view::npos) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return text.size();
}

}  // namespace

std::string_view withinJsonLimits(std::string_view text, int64_t mostValues) {
  int64_t depth = 0;
  int64_t values = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char mark = text[at];
    const bool opens = mark == '[' || mark == '{';
    if (opens && ++depth > deepest) throw InputError("its JSON nests more than {} deep", deepest);
    if ((opens || mark == ',') && ++values > mostValues)
      throw InputError("its JSON has more than {} values", mostValues);
    if (mark == ']' || mark == '}') --depth;
    if (mark == '"') at = endOfString(text, at);
  }
  return text;
}

}  // namespace trestle
