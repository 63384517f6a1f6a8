// Floats to the types of GGUF. graph/ops/quantized.h goes the other way.
#pragma once

#include "formats/gguf.h"

namespace trestle {

/// The values must fill whole blocks. Throws InputError if a type other than F32 meets one that it cannot
/// hold, such as a NaN. The bytes do not depend on the number of threads.
std::vector<std::byte> quantize(std::span<const float> values, const GgufType& type, int64_t threads);

}  // namespace trestle
