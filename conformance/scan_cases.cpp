// Running sums.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/scan.h"

namespace trestle::conformance {
namespace {

Case along(int axis, const Dims& shape) {
  return {fmt::format("cumsum_{}_along_{}", toColonString(shape), axis),
          {{shape}},
          [=](const Tensors& x) -> Tensors { return {cumsum(x[0], axis)}; },
          shape.count() < 5000};
}

const bool added = addCases({
    along(1, {70, 13}),
    along(1, {3, 37, 20}),
    along(0, {1, 5}),
    along(1, {3, 4100}),
    along(0, {300, 260}),
    along(0, {70001}),
    {"cumsum_integers",
     {{{2, 520}, 0, 255, 1, DType::u8}, {{9, 5}, -1e15, 1e15, 1, DType::i64}},
     [](const Tensors& x) -> Tensors { return {cumsum(x[0], 1), cumsum(x[1], 0, true)}; },
     false},
    {"cumsum_keeps_what_comes_before_an_infinity",
     {{{2, 40}, 0, 20, 1, DType::i32}},
     [](const Tensors& x) -> Tensors {
       const auto spoil = [](Scalar number) { return select(number, number.to(DType::f32), HUGE_VAL); };
       return {cumsum(mapAs({DType::f32, x[0].shape()}, spoil, x[0]), 1)};
     },
     false},
});

}  // namespace
}  // namespace trestle::conformance
