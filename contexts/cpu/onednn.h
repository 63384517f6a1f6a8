// Products and convolutions by oneDNN. No other file of the engine depends on that library.
#pragma once

#include <optional>

#include "engine/context.h"

namespace trestle::cpu {

/// Extends the rule for matmul or a convolution: bf16 goes to oneDNN on processors that multiply it natively.
KernelRule withOneDnn(const KernelRule& rule);

/// "3.2.0", or nothing in a build without it.
std::optional<std::string> oneDnnVersion();

}  // namespace trestle::cpu
