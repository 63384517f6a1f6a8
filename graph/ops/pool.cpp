#include "graph/ops/pool.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

TensorType pooledType(const Tensor& x, const Attrs& attrs) {
  const Window window = Window::from(attrs);
  const Dims shape = window.slide(x.shape());
  if (!isFloat(x.dtype()) || window.dilation != Dims{1, 1}) throw InputError("needs floats and no dilation");
  for (const int axis : {0, 1}) {
    if (std::max(window.padBefore[axis], window.padAfter[axis]) >= window.size[axis]) {
      throw InputError("the padding must be smaller than the {}x{} window", window.size[0], window.size[1]);
    }
  }
  return {x.dtype(), shape};
}

DType tapType(const Attrs& attrs) { return attrs.dims("size").count() <= 256 ? DType::u8 : DType::i32; }

/// [B, C, OH, OW] -> [B, C, 1, OH * OW], which broadcasts over the taps.
Tensor perWindow(const Tensor& y) { return reshape(y, {y.size(0), y.size(1), 1, y.size(2) * y.size(3)}); }

/// [1, OH * OW]: how many of each window's taps are not padding.
Tensor tapCounts(const Dims& image, const Window& window) {
  const Tensor taps = windowTaps(image, window);
  return sum(mapAs({DType::f32, taps.shape()}, [](Scalar tap) { return tap >= 0; }, taps), {0});
}

Tensors defineMaxPool(const Tensors& in, const Attrs& attrs) {
  const Window window = Window::from(attrs);
  const TensorType type = pooledType(in[0], attrs);
  const Tensor taps = windowTaps(in[0].shape(), window);
  const Tensor values = unfold(in[0], window);
  const Tensor y =
      max(map([](Scalar x, Scalar tap) { return select(tap >= 0, x, -HUGE_VAL); }, values, taps), {2});
  const Tensor result = reshape(cast(y, type.dtype), type.shape);
  if (attrs.has("without_taps")) return {result};
  const auto candidate = [&](Scalar x, Scalar y, Scalar tap) {
    const Scalar wins = select(tap >= 0, select(equal(x, x), equal(x, y), 1), 0);
    return select(wins, indexAlong(-2), static_cast<double>(taps.size(0)));
  };
  const Tensor first = min(mapAs({DType::i32, values.shape()}, candidate, values, y, taps), {2});
  return {result, reshape(cast(first, tapType(attrs)), type.shape)};
}

}  // namespace

const Op maxPoolOp{
    .name = "max_pool",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      const TensorType type = pooledType(in[0], attrs);
      if (attrs.has("without_taps")) return {type};
      return {type, {tapType(attrs), type.shape}};
    },
    .definition = defineMaxPool,
    .gradient =
        [](const Backward& b) {
          const Tensor& x = b.inputs[0];
          return makeNode(maxPoolGradOp, {b.upstream[0], b.outputs[1]}, b.attrs.with("image", x.shape()),
                          {x.type()});
        },
    .prune = [](const Tensors& in, const Attrs& attrs, const std::vector<bool>& used) -> Tensors {
      if (used.size() == 1 || used[1]) return {};
      return {apply(maxPoolOp, in, attrs.with("without_taps", int64_t{1}))[0], {}};
    },
};

const Op maxPoolGradOp{
    .name = "max_pool_grad",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Window window = Window::from(attrs);
      const Tensor dy = perWindow(in[0]);
      const auto route = [](Scalar dy, Scalar tap) { return select(equal(tap, indexAlong(-2)), dy, 0); };
      const Tensor taps =
          mapAs({dy.dtype(), dy.shape().with(2, window.size.count())}, route, dy, perWindow(in[1]));
      return {fold(taps, attrs.dims("image"), window)};
    },
};

const Op averagePoolOp{
    .name = "average_pool",
    .infer = [](const Tensors& in, const Attrs& attrs) { return std::vector{pooledType(in[0], attrs)}; },
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Window window = Window::from(attrs);
      const Tensor y = sum(unfold(in[0], window), {2}) / tapCounts(in[0].shape(), window);
      return {reshape(cast(y, in[0].dtype()), window.slide(in[0].shape()))};
    },
    .gradient =
        [](const Backward& b) {
          const Tensor& x = b.inputs[0];
          return makeNode(averagePoolGradOp, b.upstream, b.attrs.with("image", x.shape()), {x.type()});
        },
};

const Op averagePoolGradOp{
    .name = "average_pool_grad",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Window window = Window::from(attrs);
      const Dims& image = attrs.dims("image");
      const Tensor share = perWindow(in[0]) / tapCounts(image, window);
      return {cast(fold(broadcastTo(share, share.shape().with(2, window.size.count())), image, window),
                   in[0].dtype())};
    },
};

Tensor maxPool(const Tensor& x, const Window& window) { return apply(maxPoolOp, {x}, window.attrs())[0]; }
Tensor averagePool(const Tensor& x, const Window& window) {
  return apply(averagePoolOp, {x}, window.attrs())[0];
}

}  // namespace trestle
