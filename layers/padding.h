#pragma once

#include "graph/ops/window.h"
#include "layers/property.h"

namespace trestle {

/// A `padding` key.
struct Padding {
  /// Whether to pad so that the output is the input's size divided by the stride, rounded up.
  bool same = false;
  Dims before{0, 0};
  Dims after{0, 0};

  static Kind<Padding> kind();
  /// `window` with its padding set for this B:C:H:W input.
  Window around(const Dims& image, Window window) const;
};

}  // namespace trestle
