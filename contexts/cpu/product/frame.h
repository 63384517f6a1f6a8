#pragma once

#include "contexts/cpu/product/convolution.h"

namespace trestle::cpu {

/// The image with its padding written out, so that no window needs a test.
struct Frame {
  explicit Frame(const Convolution& conv, bool hasPlanes = false)
      : conv(conv),
        planes(hasPlanes ? conv.channels : 1),
        pixel(conv.channels / planes),
        height(conv.image[2] + conv.window.padBefore[0] + conv.window.padAfter[0]),
        pitch((conv.image[3] + conv.window.padBefore[1] + conv.window.padAfter[1]) * pixel),
        line(conv.image[3] * pixel),
        size(planes * height * pitch),
        corner(dot(conv.window.padBefore, {pitch, pixel})) {}

  bool isPadded() const { return height * pitch != conv.image[2] * line; }
  /// Each window's first element, and from there each element of a window that the first group reads.
  Walk windows() const {
    return {{conv.batch, conv.result[2], conv.result[3]},
            {size, conv.window.stride[0] * pitch, conv.window.stride[1] * pixel}};
  }
  Walk taps() const {
    const Window& window = conv.window;
    if (window.dilation[1] == 1 && conv.groups == 1 && planes == 1)
      return {{window.size[0], window.size[1] * pixel}, {window.dilation[0] * pitch, 1}};
    return {{window.size[0], window.size[1], conv.channels / conv.groups},
            {window.dilation[0] * pitch, window.dilation[1] * pixel, planes > 1 ? height * pitch : 1}};
  }

  /// One worker's share of writing it.
  template <class T>
  void pad(T* padded, const T* x, T padding, int worker, int workers) const {
    const Range rows = Range{0, conv.batch * planes * height}.share(worker, workers);
    const int64_t left = conv.window.padBefore[1] * pixel;
    for (int64_t row = rows.first; row < rows.last; ++row) {
      T* const to = padded + (row * pitch);
      T* done = to;
      const int64_t source = (row % height) - conv.window.padBefore[0];
      if (source >= 0 && source < conv.image[2]) {
        const T* from = x + (((row / height * conv.image[2]) + source) * line);
        done = std::copy_n(from, line, std::fill_n(to, left, padding));
      }
      std::fill(done, to + pitch, padding);
    }
  }

  Convolution conv;
  /// One of the two holds the channels, and the other is 1.
  int64_t planes;
  int64_t pixel;
  int64_t height;
  /// In elements: a row with and without its padding, a padded image, and where the image starts in it.
  int64_t pitch;
  int64_t line;
  int64_t size;
  int64_t corner;
};

}  // namespace trestle::cpu
