#pragma once

#include <cstdint>
#include <string_view>

namespace trestle {

/// Returns `text`, for a JSON parser. Throws InputError if it nests too deep or has too many values, since a
/// parsed tree can take eighty times the memory of its text.
std::string_view withinJsonLimits(std::string_view text, int64_t mostValues = int64_t{1} << 22);

}  // namespace trestle
