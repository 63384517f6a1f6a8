#include "graph/ops/window.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"

namespace trestle {

Window Window::from(const Attrs& attrs) {
  return {attrs.dims("size"), attrs.dims("stride"), attrs.dims("dilation"), attrs.dims("pad_before"),
          attrs.dims("pad_after")};
}

Attrs Window::attrs() const {
  return {{"size", size},
          {"stride", stride},
          {"dilation", dilation},
          {"pad_before", padBefore},
          {"pad_after", padAfter}};
}

Dims Window::slide(const Dims& image) const {
  if (image.size() != 4) throw InputError("needs a [B, C, H, W] input, not {}", toString(image));
  Dims output = image;
  for (const int axis : {0, 1}) {
    if (std::min({size[axis], stride[axis], dilation[axis]}) < 1 ||
        std::min(padBefore[axis], padAfter[axis]) < 0) {
      throw InputError("not a valid window: {}", toString(attrs()));
    }
    const int64_t room = image[2 + axis] + padBefore[axis] + padAfter[axis] - extent(axis);
    if (room < 0) {
      throw InputError("a {}x{} window does not fit a {}x{} input; use a smaller window or more padding",
                       extent(0), extent(1), image[2], image[3]);
    }
    output[2 + axis] = (room / stride[axis]) + 1;
  }
  return output;
}

Tensor windowTaps(const Dims& image, const Window& window) {
  const Dims output = window.slide(image);
  const auto literal = [](int64_t value) { return Scalar(static_cast<double>(value)); };
  const Tensor taps = mapAs({DType::i64, {window.size[0], window.size[1], output[2], output[3]}}, [&] {
    const Scalar row = position({window.dilation[0], 0, window.stride[0], 0}) - literal(window.padBefore[0]);
    const Scalar column =
        position({0, window.dilation[1], 0, window.stride[1]}) - literal(window.padBefore[1]);
    const Scalar inside =
        (row >= 0) & (row < literal(image[2])) & (column >= 0) & (column < literal(image[3]));
    return select(inside, row * literal(image[3]) + column, -1);
  });
  return reshape(taps, {window.size.count(), output[2] * output[3]});
}

Tensor unfold(const Tensor& x, const Window& window) {
  const Tensor taps = windowTaps(x.shape(), window);
  const Tensor planes = reshape(x, {x.size(0), x.size(1), x.size(2) * x.size(3)});
  return reshape(gather(planes, reshape(taps, {taps.count()}), 2),
                 {x.size(0), x.size(1), taps.size(0), taps.size(1)});
}

Tensor fold(const Tensor& taps, const Dims& image, const Window& window) {
  const Tensor index = windowTaps(image, window);
  const Tensor planes = reshape(taps, {image[0], image[1], index.count()});
  return reshape(scatterAdd(planes, reshape(index, {index.count()}), 2, image[2] * image[3]), image);
}

}  // namespace trestle
