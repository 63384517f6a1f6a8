#pragma once

#include "graph/tensor.h"
#include "layers/property.h"

namespace trestle {

/// The names of the initializers.
Kind<std::string> initializerKind();

/// f32 starting values for a B:C:H:W weight. They depend on the seed and the weight's name, and on nothing
/// else.
Tensor initialValues(const std::string& initializer, const Dims& shape, uint64_t seed,
                     const std::string& name);

}  // namespace trestle
