#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// A 3x3 convolution as 36 matrix products, with a quarter of the multiplications.
struct Winograd {
  /// Nothing unless the call is a convolution or its input gradient with a stride of 1. It is channels-last.
  static std::optional<Winograd> of(const Call& call);

  Call product;
  /// From the image and the filter to the product's factors, and from its result to the call's.
  std::vector<codegen::Routine> transforms;
};

}  // namespace trestle::cuda
