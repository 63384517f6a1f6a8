// Convolution is a matrix product between the filters and the unfolded image.
#include "graph/ops/conv.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// [B, C * KH * KW, OH * OW].
Tensor patches(const Tensor& x, const Window& window) {
  const Tensor taps = unfold(x, window);
  return reshape(taps, {taps.size(0), taps.size(1) * taps.size(2), taps.size(3)});
}

/// [F, C * KH * KW].
Tensor filterRows(const Tensor& filter) {
  return reshape(filter, {filter.size(0), filter.shape().slice(1, 4).count()});
}

/// [B, F, OH * OW].
Tensor planes(const Tensor& y) { return reshape(y, {y.size(0), y.size(1), y.size(2) * y.size(3)}); }

Tensor gradInput(const Tensor& dy, const Tensor& filter, const Tensor& x, const Attrs& attrs) {
  return makeNode(conv2dGradInputOp, {dy, filter}, attrs.with("image", x.shape()), {x.type()})[0];
}

Tensor gradFilter(const Tensor& x, const Tensor& dy, const Tensor& filter, const Attrs& attrs) {
  return makeNode(conv2dGradFilterOp, {x, dy}, attrs, {filter.type()})[0];
}

Tensors inProductType(const Tensor& x, const Tensor& filter) {
  const Tensor image = castForProduct(x);
  const Tensor weights = castForProduct(filter);
  const DType dtype = promote(image.dtype(), weights.dtype());
  return {cast(image, dtype), cast(weights, dtype)};
}

}  // namespace

const Op conv2dOp{
    .name = "conv2d",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      const Window window = Window::from(attrs);
      const Dims output = window.slide(in[0].shape());
      if (in[1].rank() != 4 ||
          in[1].shape().slice(1, 4) != Dims{in[0].size(1), window.size[0], window.size[1]}) {
        throw InputError("the filter {} does not fit the input {} and the window {}", toString(in[1].shape()),
                         toString(in[0].shape()), toString(window.size));
      }
      if (!isFloat(in[0].dtype())) throw InputError("needs floats, not {}", toString(in[0].type()));
      return {{in[0].dtype(), output.with(1, in[1].size(0))}};
    },
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Window window = Window::from(attrs);
      const Dims output = window.slide(in[0].shape()).with(1, in[1].size(0));
      return {reshape(matmul(filterRows(in[1]), patches(in[0], window)), output)};
    },
    .gradient = [](const Backward& b) -> Tensors {
      return {gradInput(b.upstream[0], b.inputs[1], b.inputs[0], b.attrs),
              gradFilter(b.inputs[0], b.upstream[0], b.inputs[1], b.attrs)};
    },
};

const Op conv2dGradInputOp{
    .name = "conv2d_grad_input",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      return {fold(matmul(transpose(filterRows(in[1])), planes(in[0])), attrs.dims("image"),
                   Window::from(attrs))};
    },
    .gradient = [](const Backward& b) -> Tensors {
      const Attrs window = Window::from(b.attrs).attrs();
      return {apply(conv2dOp, {b.upstream[0], b.inputs[1]}, window)[0],
              gradFilter(b.upstream[0], b.inputs[0], b.inputs[1], window)};
    },
};

const Op conv2dGradFilterOp{
    .name = "conv2d_grad_filter",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Window window = Window::from(attrs);
      const Tensor total = sum(matmul(planes(in[1]), transpose(patches(in[0], window))), {0});
      return {reshape(cast(total, in[0].dtype()),
                      {in[1].size(1), in[0].size(1), window.size[0], window.size[1]})};
    },
};

Tensor conv2d(const Tensor& x, const Tensor& filter, const Window& window) {
  return apply(conv2dOp, inProductType(x, filter), window.attrs())[0];
}

Tensor conv2dTranspose(const Tensor& x, const Tensor& filter, const Window& window) {
  if (x.rank() != 4 || filter.rank() != 4 ||
      filter.shape().slice(1, 4) != Dims{x.size(1), window.size[0], window.size[1]}) {
    throw InputError("conv2d_transpose: the filter {} does not fit the input {}", toString(filter.shape()),
                     toString(x.shape()));
  }
  Dims image = x.shape().with(1, filter.size(0));
  for (const int axis : {0, 1}) {
    image[2 + axis] = (x.size(2 + axis) - 1) * window.stride[axis] + window.extent(axis) -
                      window.padBefore[axis] - window.padAfter[axis];
    if (image[2 + axis] < 1) throw InputError("conv2d_transpose: the padding leaves no output");
  }
  return apply(conv2dGradInputOp, inProductType(x, permute(filter, {1, 0, 2, 3})),
               window.attrs().with("image", image))[0];
}

}  // namespace trestle
