// The axes of every nest here are two that are reduced, for height and width, and then b, c, h, w.
#include "contexts/codegen/generator.h"
#include "contexts/codegen/sums.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/pool.h"

namespace trestle::codegen {
namespace {

Scalar literal(int64_t value) { return static_cast<double>(value); }

Dims planeStrides(const Sums& sums, const Operand& image) {
  return sums.weights({{sums.kept(0), image.strides[0]}, {sums.kept(1), image.strides[1]}});
}

bool isPadded(const Window& window, int axis) { return window.padBefore[axis] + window.padAfter[axis] > 0; }

/// How many taps of the window at this row and column are not padding.
Scalar tapsInside(const Window& window, const Dims& image, const std::array<Scalar, 2>& place) {
  Scalar count = 1;
  for (const int i : {0, 1}) {
    const Scalar start = (place[i] * literal(window.stride[i])) - literal(window.padBefore[i]);
    const Scalar size = literal(window.size[i]);
    count = count *
            (isPadded(window, i) ? minimum(start + size, literal(image[2 + i])) - maximum(start, 0) : size);
  }
  return maximum(count, 1);
}

Nest forwardNest(const Call& call) {
  const Window window = Window::from(call.attrs);
  const Operand& x = call.inputs[0];
  Sums sums(call, window.size);
  std::vector<Lookup> lookups;
  Scalar inside = 1;
  for (const int i : {0, 1}) {
    lookups.push_back({.weights = sums.weights({{sums.kept(2 + i), window.stride[i]}, {i, 1}}),
                       .offset = -window.padBefore[i],
                       .size = x.shape[2 + i],
                       .stride = x.strides[2 + i]});
    const Scalar pixel = position(lookups[i].weights) - literal(window.padBefore[i]);
    if (isPadded(window, i)) inside = inside * (pixel >= 0) * (pixel < literal(x.shape[2 + i]));
  }
  const Scalar value = sums.read(0, planeStrides(sums, x), lookups);
  const Operand leader{x.dtype, call.outputs[0].shape,
                       denseStrides(call.outputs[0].shape, axisOrder(x.shape, x.strides))};
  if (call.op == &averagePoolOp) {
    const Scalar count = tapsInside(window, x.shape, {indexAlong(-2), indexAlong(-1)});
    return sums.finish({sums.reduce(Prim::add, value) / count}, leader);
  }
  const Scalar largest = sums.reduce(Prim::maximum, select(inside, value, -HUGE_VAL));
  if (call.outputs.size() == 1) return sums.finish({largest}, leader);
  const Scalar wins = select(inside, select(equal(value, value), equal(value, largest), 1), 0);
  const Scalar tap = position(sums.weights({{0, window.size[1]}, {1, 1}})).to(DType::u32);
  return sums.finish({largest, sums.reduce(Prim::minimum, select(wins, tap, literal(window.size.count())))},
                     leader);
}

/// Each pixel sums over the windows that may cover it, going back from the last that starts at or before it.
Nest gradientNest(const Call& call) {
  const Window window = Window::from(call.attrs);
  const Operand& dy = call.inputs[0];
  Sums sums(call, {divideUp(window.size[0], window.stride[0]), divideUp(window.size[1], window.stride[1])});
  std::array<Scalar, 2> place;
  std::array<Scalar, 2> tap;
  for (const int i : {0, 1}) {
    const Scalar pixel = indexAlong(i - 2) + literal(window.padBefore[i]);
    const Scalar stride = literal(window.stride[i]);
    const Scalar back = position(sums.weights({{i, 1}}));
    place[i] = (pixel / stride) - back;
    tap[i] = (pixel % stride) + (back * stride);
  }
  const auto read = [&](int input) {
    const Operand& operand = call.inputs[input];
    std::vector<Lookup> lookups;
    for (const int i : {0, 1}) {
      lookups.push_back({.weights = sums.weights({{sums.kept(2 + i), 1}, {i, -window.stride[i]}}),
                         .offset = window.padBefore[i],
                         .divisor = window.stride[i],
                         .size = operand.shape[2 + i],
                         .stride = operand.strides[2 + i]});
    }
    return sums.read(input, planeStrides(sums, operand), lookups);
  };
  Scalar term = read(0);
  if (call.op == &maxPoolGradOp) {
    const Scalar own = ((tap[0] * literal(window.size[1])) + tap[1]).to(DType::u32);
    term = select(equal(read(1).to(DType::u32), own), term, 0);
  } else {
    term = term * (1 / tapsInside(window, call.outputs[0].shape, place).to(computeType(dy.dtype)));
  }
  for (const int i : {0, 1}) {
    if (window.size[i] % window.stride[i] != 0) term = select(tap[i] < literal(window.size[i]), term, 0);
  }
  return sums.finish({sums.reduce(Prim::add, term)}, call.outputs[0]);
}

/// Inputs may have any layout. Outputs are channels-last, for the convolutions around them.
bool claimPool(Call& call, const Target& /*target*/) {
  for (Operand& output : call.outputs) output.require({0, 2, 3, 1});
  return true;
}

template <Nest (*nestOf)(const Call&)>
Routine generatePool(const Call& call, const Target& target, bool /*deterministic*/) {
  Routine routine(call);
  addStep(routine, nestOf(call), target);
  return routine;
}

}  // namespace

std::vector<Generator> poolGenerators() {
  return {{&maxPoolOp, claimPool, generatePool<forwardNest>, false, true},
          {&averagePoolOp, claimPool, generatePool<forwardNest>, true, true},
          {&maxPoolGradOp, claimPool, generatePool<gradientNest>, true, true},
          {&averagePoolGradOp, claimPool, generatePool<gradientNest>, true, true}};
}

}  // namespace trestle::codegen
