// Compiled kernels and tuning choices, kept between runs in $XDG_CACHE_HOME/trestle or ~/.cache/trestle.
// The cache only saves time: one that is damaged, read-only or missing changes no result.
#pragma once

#include <optional>
#include <string>

namespace trestle::codegen {

/// The key must say everything that the value depends on.
std::optional<std::string> loadCached(const std::string& key);
void storeCached(const std::string& key, const std::string& value);

}  // namespace trestle::codegen
