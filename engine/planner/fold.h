// Following a scale and a shift for each channel through the maps after a product.
#pragma once

#include <optional>

#include "graph/tensor.h"

namespace trestle {

/// x * scale + shift. Both have one type.
struct Affine {
  /// With a map applied to the result, which is its input `number`. Nothing unless the map only scales and
  /// shifts that, by operands that broadcast to the scale's shape.
  std::optional<Affine> then(const Node& map, size_t number) const;

  Tensor scale;
  Tensor shift;
};

}  // namespace trestle
