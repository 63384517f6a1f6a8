#pragma once

#include "layers/tensor_dim.h"

namespace ml::train {

using trestle::TensorDim;

}  // namespace ml::train
