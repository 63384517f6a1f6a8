#pragma once

#include "graph/tensor.h"

namespace trestle {

/// As in graph/tensor.h, and hands each gradient to `take` as soon as it is complete. What that creates comes
/// before the rest of the backward pass in program order.
Tensors gradients(const Tensors& outputs, const Tensors& seeds, const Tensors& wrt,
                  const std::function<void(size_t number, const Tensor& gradient)>& take);

}  // namespace trestle
