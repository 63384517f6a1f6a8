// Work that may crash or hang on bad input, kept out of this process.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>

namespace trestle {

/// Runs `produce` in a copy of this process, for so many seconds of processor time at most, while `consume`
/// reads what it writes. If the copy dies or throws, the stream just ends.
void pipeFromChild(int64_t seconds, const std::function<void(std::FILE*)>& produce,
                   const std::function<void(std::FILE*)>& consume);

}  // namespace trestle
