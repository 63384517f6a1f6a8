// Sorting, top-k, argmax, argmin and nonzero.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/sort.h"

namespace trestle::conformance {
namespace {

Tensors both(const Sorted& sorted) { return {sorted.values, sorted.indices}; }

/// On a coarse grid, so that there are ties.
Case top(const Dims& shape, int axis, int64_t k, bool largest) {
  return {fmt::format("sort_{}_along_{}_keeping_{}", toColonString(shape), axis, k),
          {{shape, -2, 2, 0.0625}},
          [=](const Tensors& x) { return both(topK(x[0], k, axis, largest)); },
          false};
}

Case extremes(const Dims& shape, int axis) {
  return {fmt::format("arg_extreme_{}_along_{}", toColonString(shape), axis),
          {{shape, -2, 2, 0.0625}},
          [=](const Tensors& x) -> Tensors { return {argmax(x[0], axis), argmin(x[0], axis)}; },
          false};
}

/// NaNs of both signs, infinities and both zeros, among whole numbers.
Tensors specials(const Tensors& in) {
  const auto replace = [](Scalar number) {
    Scalar value = number.to(DType::f32);
    double place = 0;
    for (const double special : {std::nan(""), -std::nan(""), HUGE_VAL, -HUGE_VAL, -0.0})
      value = select(equal(number, ++place), special, value);
    return value;
  };
  const Tensor x = mapAs({DType::f32, in[0].shape()}, replace, in[0]);
  const Sorted up = sort(x);
  return {up.values, up.indices, topK(x, 40).indices, argmax(x), argmin(x)};
}

/// With a third of its flags set, whatever the draw.
Tensors nonzeros(const Tensors& in) {
  const auto isChosen = [](Scalar offset) { return equal(indexAlong(-1) % 3, offset); };
  const Tensor flags = mapAs({DType::u8, {700, 3}}, isChosen, in[0]);
  return apply(nonzeroOp, {reshape(flags, {2100})}, {{"count", int64_t{700}}});
}

const bool added = addCases({
    {"nonzero", {{{700, 1}, 0, 2, 1, DType::i32}}, nonzeros, false},
    {"sort_values",
     {{{3, 4, 5}}},
     [](const Tensors& x) -> Tensors { return {sort(x[0], 0).values, topK(x[0], 2).values}; }},
    top({70, 13}, 1, 13, false),
    top({3, 100, 2}, 1, 100, true),
    top({4, 1}, 1, 1, true),
    top({4200}, 0, 4200, false),
    top({2, 1100}, 1, 7, true),
    extremes({5, 1031}, 1),
    extremes({2, 600, 12}, 1),
    extremes({7, 9}, 0),
    {"sort_specials", {{{3, 520}, -200, 200, 1, DType::i32}}, specials, false},
    {"sort_integers",
     {{{2, 520}, -99, 99, 1, DType::i8}, {{5, 9}, -1e15, 1e15, 1, DType::i64}},
     [](const Tensors& x) -> Tensors {
       return {argsort(x[0]), argmin(x[0]), sort(x[1], 0, true).values, argmax(x[1])};
     },
     false},
});

}  // namespace
}  // namespace trestle::conformance
