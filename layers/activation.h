#pragma once

#include <string>
#include <vector>

#include "graph/tensor.h"

namespace trestle {

std::vector<std::string> activationNames();
/// Applies the function that an `activation` key names.
Tensor activate(const std::string& name, const Tensor& x);

}  // namespace trestle
