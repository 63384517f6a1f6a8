// The sliding window that convolution and pooling share. Images are [B, C, H, W].
#pragma once

#include "graph/tensor.h"

namespace trestle {

/// Each member is (height, width).
struct Window {
  Dims size;
  Dims stride{1, 1};
  Dims dilation{1, 1};
  Dims padBefore{0, 0};
  Dims padAfter{0, 0};

  static Window from(const Attrs& attrs);
  Attrs attrs() const;

  /// How far the window reaches along an axis, gaps included.
  int64_t extent(int axis) const { return ((size[axis] - 1) * dilation[axis]) + 1; }
  /// [B, C, OH, OW] for an image of this shape. Throws if the window does not fit.
  Dims slide(const Dims& image) const;
};

/// i64 [KH * KW, OH * OW]: where each tap of each window lies in a flattened H x W plane; -1 in the padding.
Tensor windowTaps(const Dims& image, const Window& window);
/// [B, C, H, W] -> [B, C, KH * KW, OH * OW], with zeros for the padding.
Tensor unfold(const Tensor& x, const Window& window);
/// The transpose of unfold: adds each tap back onto its pixel.
Tensor fold(const Tensor& taps, const Dims& image, const Window& window);

}  // namespace trestle
