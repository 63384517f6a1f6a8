#include <numeric>

#include "contexts/codegen/generator.h"
#include "contexts/codegen/sums.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"

namespace trestle::codegen {
namespace {

struct Read {
  Dims strides;
  std::vector<Lookup> lookups;
};

Nest sumOfProducts(Sums& sums, const Call& call, const Read& a, const Read& b) {
  const Scalar first = sums.read(0, a.strides, a.lookups);
  return sums.finish({sums.reduce(Prim::add, first * sums.read(1, b.strides, b.lookups))}, call.outputs[0]);
}

Nest matmulNest(const Call& call) {
  const Operand& a = call.inputs[0];
  const Operand& b = call.inputs[1];
  Sums sums(call, {a.shape[-1]});
  const auto strides = [&](Operand factor, int inner) {
    factor.shape[inner] = 1;
    return sums.broadcast(factor).with(0, factor.strides[inner]);
  };
  return sumOfProducts(sums, call, {strides(a, -1)}, {strides(b, -2)});
}

/// The pixel of `image` under a tap of a window. Each pair of axes is height and width, starting there.
std::vector<Lookup> underTap(const Sums& sums, const Window& window, const Operand& image, int place,
                             int tap) {
  std::vector<Lookup> lookups;
  for (const int i : {0, 1}) {
    lookups.push_back(
        {.weights = sums.weights({{place + i, window.stride[i]}, {tap + i, window.dilation[i]}}),
         .offset = -window.padBefore[i],
         .size = image.shape[2 + i],
         .stride = image.strides[2 + i]});
  }
  return lookups;
}

/// Moves an operand on by `stride` for each group, as the nest's `axis` passes through that many channels.
void addGroups(const Sums& sums, const Call& call, int axis, int64_t channels, int64_t stride, Read& read) {
  const int64_t groups = groupsOf(call.attrs);
  if (groups == 1) return;
  if (channels == groups) {
    read.strides[axis] += stride;
  } else {
    read.lookups.push_back({.weights = sums.weights({{axis, 1}}),
                            .divisor = channels / groups,
                            .size = groups,
                            .stride = stride});
  }
}

/// The axes are kh, kw, c; b, f, oh, ow.
Nest convolutionNest(const Call& call, const Window& window) {
  const Operand& x = call.inputs[0];
  const Dims& filter = call.inputs[1].strides;
  const int64_t channels = call.inputs[1].shape[1];
  Sums sums(call, {window.size[0], window.size[1], channels});
  Read pixel{sums.weights({{3, x.strides[0]}, {2, x.strides[1]}}), underTap(sums, window, x, 5, 0)};
  addGroups(sums, call, 4, call.outputs[0].shape[1], channels * x.strides[1], pixel);
  return sumOfProducts(sums, call, pixel,
                       {sums.weights({{4, filter[0]}, {2, filter[1]}, {0, filter[2]}, {1, filter[3]}})});
}

/// The axes are kh, kw, f; b, c, h, w.
Nest inputGradientNest(const Call& call, const Window& window) {
  const Operand& dy = call.inputs[0];
  const Dims& filter = call.inputs[1].strides;
  const int64_t filters = dy.shape[1] / groupsOf(call.attrs);
  Sums sums(call, {window.size[0], window.size[1], filters});
  Read pixel{sums.weights({{3, dy.strides[0]}, {2, dy.strides[1]}})};
  for (const int i : {0, 1}) {
    pixel.lookups.push_back({.weights = sums.weights({{5 + i, 1}, {i, -window.dilation[i]}}),
                             .offset = window.padBefore[i],
                             .divisor = window.stride[i],
                             .exact = true,
                             .size = dy.shape[2 + i],
                             .stride = dy.strides[2 + i]});
  }
  Read tap{sums.weights({{2, filter[0]}, {4, filter[1]}, {0, filter[2]}, {1, filter[3]}})};
  const int64_t channels = call.outputs[0].shape[1];
  addGroups(sums, call, 4, channels, filters * dy.strides[1], pixel);
  addGroups(sums, call, 4, channels, (filters * filter[0]) - (call.inputs[1].shape[1] * filter[1]), tap);
  return sumOfProducts(sums, call, pixel, tap);
}

/// The axes are b, oh, ow; f, c, kh, kw.
Nest filterGradientNest(const Call& call, const Window& window) {
  const Operand& x = call.inputs[0];
  const Operand& dy = call.inputs[1];
  Sums sums(call, {dy.shape[0], dy.shape[2], dy.shape[3]});
  Read pixel{sums.weights({{0, x.strides[0]}, {4, x.strides[1]}}), underTap(sums, window, x, 1, 5)};
  addGroups(sums, call, 3, dy.shape[1], call.outputs[0].shape[1] * x.strides[1], pixel);
  return sumOfProducts(
      sums, call, pixel,
      {sums.weights({{0, dy.strides[0]}, {3, dy.strides[1]}, {1, dy.strides[2]}, {2, dy.strides[3]}})});
}

Nest productNest(const Call& call) {
  if (call.op == &matmulOp) return matmulNest(call);
  const Window window = Window::from(call.attrs);
  if (withoutGroups(call.op) == &conv2dOp) return convolutionNest(call, window);
  return withoutGroups(call.op) == &conv2dGradInputOp ? inputGradientNest(call, window)
                                                      : filterGradientNest(call, window);
}

/// The nest of a matmul of the highest rank would have an axis too many, so each place along its shortest
/// batch axis gets a launch of its own.
void addSlices(Routine& routine, const Call& call, const Target& target, int boldness) {
  const Dims& shape = call.outputs[0].shape;
  const auto axis = std::min_element(shape.begin(), shape.end() - 2) - shape.begin();
  const auto without = [&](Dims dims) {
    std::rotate(dims.begin(), dims.begin() + axis, dims.begin() + axis + 1);
    return dims.slice(1, dims.size());
  };
  Call slice{call.op, {}, call.inputs, call.outputs};
  Dims steps;
  for (Operand* x : {slice.inputs.data(), &slice.inputs[1], slice.outputs.data()}) {
    steps.push_back(x->shape[axis] == 1 ? 0 : byteSize(x->dtype, x->strides[axis]));
    *x = {x->dtype, without(x->shape), without(x->strides), std::gcd(x->alignment, steps[-1])};
  }
  Nest nest = matmulNest(slice);
  for (int64_t place = 0; place < shape[axis]; ++place) {
    for (const int i : {0, 1}) nest.inputs[i].offset = place * steps[i];
    nest.outputs[0].offset = place * steps[2];
    addStep(routine, nest, tileProduct(nest, target, boldness), target);
  }
  if (call.epilogue() != nullptr) routine.steps.push_back(generateEpilogue(call, target).steps[0]);
}

}  // namespace

Routine generateProduct(const Call& call, const Target& target, int boldness) {
  Routine routine(call);
  routine.name += "_direct";
  if (call.outputs[0].shape.size() == Dims::maxRank) {
    addSlices(routine, call, target, boldness);
    return routine;
  }
  const Nest nest = productNest(call);
  addStep(routine, nest, tileProduct(nest, target, boldness), target);
  return routine;
}

Routine generateShift(const Operand& from, const Operand& to, const Dims& shift, const Target& target) {
  const Call call{&mapOp, {}, {from}, {to}};
  Sums sums(call, {});
  std::vector<Lookup> lookups;
  for (const int i : {0, 1}) {
    lookups.push_back({.weights = sums.weights({{2 + i, 1}}),
                       .offset = -shift[i],
                       .size = from.shape[2 + i],
                       .stride = from.strides[2 + i]});
  }
  const Scalar pixel = sums.read(0, sums.weights({{0, from.strides[0]}, {1, from.strides[1]}}), lookups);
  Routine routine(call);
  addStep(routine, sums.finish({pixel}, to), target);
  return routine;
}

Routine generateEpilogue(const Call& call, const Target& target) {
  const Operand& output = call.outputs[0];
  Sums sums(call, {});
  Nest nest = sums.finish({sums.read(static_cast<int>(call.inputs.size()), sums.broadcast(output))}, output);
  nest.reduced = Dims::filled(nest.shape.size(), 1);
  Routine routine(call);
  addStep(routine, nest, target);
  return routine;
}

}  // namespace trestle::codegen
