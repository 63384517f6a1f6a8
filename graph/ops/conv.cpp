// Convolution is a matrix product between the filters and the unfolded image.
#include "graph/ops/conv.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

Attrs attrsOf(const Window& window, int64_t groups) {
  return groups == 1 ? window.attrs() : window.attrs().with("groups", groups);
}

/// [B, G, C / G * KH * KW, OH * OW].
Tensor patches(const Tensor& x, const Attrs& attrs) {
  const Tensor taps = unfold(x, Window::from(attrs));
  return reshape(
      taps, {taps.size(0), groupsOf(attrs), taps.size(1) / groupsOf(attrs) * taps.size(2), taps.size(3)});
}

/// [G, F / G, C / G * KH * KW].
Tensor filterRows(const Tensor& filter, const Attrs& attrs) {
  return reshape(filter,
                 {groupsOf(attrs), filter.size(0) / groupsOf(attrs), filter.shape().slice(1, 4).count()});
}

/// [B, G, F / G, OH * OW].
Tensor planes(const Tensor& y, const Attrs& attrs) {
  return reshape(y, {y.size(0), groupsOf(attrs), y.size(1) / groupsOf(attrs), y.size(2) * y.size(3)});
}

Tensor forward(const Tensors& operands, const Attrs& attrs) {
  return apply(attrs.has("groups") ? groupedConv2dOp : conv2dOp, operands, attrs)[0];
}

Tensor gradInput(const Tensors& operands, const Dims& image, const Attrs& attrs) {
  return makeNode(attrs.has("groups") ? groupedConv2dGradInputOp : conv2dGradInputOp, operands,
                  attrs.with("image", image), {{operands[0].dtype(), image}})[0];
}

Tensor gradFilter(const Tensor& x, const Tensor& dy, const Tensor& filter, const Attrs& attrs) {
  return makeNode(attrs.has("groups") ? groupedConv2dGradFilterOp : conv2dGradFilterOp, {x, dy}, attrs,
                  {filter.type()})[0];
}

void checkFilter(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups) {
  if (x.rank() != 4 || filter.rank() != 4 || groups < 1 || x.size(1) % groups != 0 ||
      filter.size(0) % groups != 0 ||
      filter.shape().slice(1, 4) != Dims{x.size(1) / groups, window.size[0], window.size[1]}) {
    throw InputError("the filter {} does not fit the input {}, the window {} and {} group(s)",
                     toString(filter.shape()), toString(x.shape()), toString(window.size), groups);
  }
  if (!isFloat(x.dtype())) throw InputError("needs floats, not {}", toString(x.type()));
}

Tensors inProductType(const Tensor& x, const Tensor& filter) {
  const Tensor image = castForProduct(x);
  const Tensor weights = castForProduct(filter);
  const DType dtype = promote(image.dtype(), weights.dtype());
  return {cast(image, dtype), cast(weights, dtype)};
}

constexpr Op forwardOp(std::string_view name) {
  return {
      .name = name,
      .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
        const Window window = Window::from(attrs);
        const Dims output = window.slide(in[0].shape());
        checkFilter(in[0], in[1], window, groupsOf(attrs));
        return {{in[0].dtype(), output.with(1, in[1].size(0))}};
      },
      .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
        const Dims output = Window::from(attrs).slide(in[0].shape()).with(1, in[1].size(0));
        return {reshape(matmul(filterRows(in[1], attrs), patches(in[0], attrs)), output)};
      },
      .gradient = [](const Backward& b) -> Tensors {
        return {gradInput({b.upstream[0], b.inputs[1]}, b.inputs[0].shape(), b.attrs),
                gradFilter(b.inputs[0], b.upstream[0], b.inputs[1], b.attrs)};
      },
  };
}

constexpr Op gradInputOp(std::string_view name) {
  return {
      .name = name,
      .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
        return {fold(matmul(transpose(filterRows(in[1], attrs)), planes(in[0], attrs)), attrs.dims("image"),
                     Window::from(attrs))};
      },
      .gradient = [](const Backward& b) -> Tensors {
        const Attrs attrs = attrsOf(Window::from(b.attrs), groupsOf(b.attrs));
        return {forward({b.upstream[0], b.inputs[1]}, attrs),
                gradFilter(b.upstream[0], b.inputs[0], b.inputs[1], attrs)};
      },
  };
}

constexpr Op gradFilterOp(std::string_view name) {
  return {
      .name = name,
      .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
        const Dims size = Window::from(attrs).size;
        const Tensor total = sum(matmul(planes(in[1], attrs), transpose(patches(in[0], attrs))), {0});
        return {reshape(cast(total, in[0].dtype()),
                        {in[1].size(1), in[0].size(1) / groupsOf(attrs), size[0], size[1]})};
      },
  };
}

}  // namespace

const Op conv2dOp = forwardOp("conv2d");
const Op conv2dGradInputOp = gradInputOp("conv2d_grad_input");
const Op conv2dGradFilterOp = gradFilterOp("conv2d_grad_filter");
const Op groupedConv2dOp = forwardOp("grouped_conv2d");
const Op groupedConv2dGradInputOp = gradInputOp("grouped_conv2d_grad_input");
const Op groupedConv2dGradFilterOp = gradFilterOp("grouped_conv2d_grad_filter");

const Op* withoutGroups(const Op* op) {
  if (op == &conv2dOp || op == &groupedConv2dOp) return &conv2dOp;
  if (op == &conv2dGradInputOp || op == &groupedConv2dGradInputOp) return &conv2dGradInputOp;
  return op == &conv2dGradFilterOp || op == &groupedConv2dGradFilterOp ? &conv2dGradFilterOp : nullptr;
}

int64_t groupsOf(const Attrs& attrs) { return attrs.has("groups") ? attrs.integer("groups") : 1; }

Tensor conv2d(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups) {
  return forward(inProductType(x, filter), attrsOf(window, groups));
}

Tensor conv2dTranspose(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups) {
  checkFilter(x, filter, window, groups);
  Dims image = x.shape().with(1, filter.size(0));
  for (const int axis : {0, 1}) {
    image[2 + axis] = (x.size(2 + axis) - 1) * window.stride[axis] + window.extent(axis) -
                      window.padBefore[axis] - window.padAfter[axis];
    if (image[2 + axis] < 1) throw InputError("conv2d_transpose: the padding leaves no output");
  }
  window.slide(image);  // Throws if the window is not valid.
  const int64_t filters = filter.size(0) / groups;
  const Tensor swapped =
      permute(reshape(filter, {groups, filters, filter.size(1), window.size.count()}), {0, 2, 1, 3});
  return gradInput(inProductType(x, reshape(swapped, {x.size(1), filters, window.size[0], window.size[1]})),
                   image, attrsOf(window, groups));
}

}  // namespace trestle
