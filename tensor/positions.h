// From tensors of indices to positions, checking their range without waiting for the device. Not for users.
#pragma once

#include "graph/tensor.h"

namespace trestle {

/// When an index that is out of range throws. On the host, that is always at once.
enum class Report : uint8_t { now, whenRead };

/// Takes indices along axes of these sizes, which broadcast. Gives row-major positions in those axes as one.
Tensor flattenPositions(Tensors indices, const Dims& sizes, Report report);

}  // namespace trestle
