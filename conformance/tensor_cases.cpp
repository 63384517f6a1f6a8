// The ops behind the tensor library, and the dtypes and functions that the planner writes in simpler ones.
#include "conformance/case.h"
#include "graph/ops/collective.h"
#include "graph/ops/index.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/norm.h"
#include "graph/ops/shape.h"

namespace trestle::conformance {
namespace {

const bool added = addCases({
    {"statistics",
     {{{5, 6, 37}}},
     [](const Tensors& x) -> Tensors {
       return {x[0].sum({0, 2}), x[0].mean(1), x[0].var(-1, true), x[0].max(0), x[0].min()};
     },
     false},
    // With one rank the values stay as they are, but they take the same way through the engine.
    {"collectives",
     {{{5, 37}}, {{3}}},
     [](const Tensors& x) -> Tensors {
       const Tensors sums = allReduce({x[0] * x[0], x[1]}, 1, true);
       return {sums[1], allGather(reduceScatter(unsqueeze(sums[0], 0), true) * 2, 1)};
     }},
    {"pooled_batch_norm",
     {{{6, 5, 3, 3}}, {{1, 5, 1, 1}, 0.5, 2}, {{1, 5, 1, 1}}},
     [](const Tensors& x) -> Tensors {
       const ShareScope scope({.samples = 6}, true);
       return {batchNorm(x[0], x[1], x[2], {0, 2, 3}, 1e-3).y};
     }},
    {"dot", {{{301}}, {{301}}}, [](const Tensors& x) -> Tensors { return {dot(x[0], x[1])}; }},
    {"put",
     {{{3, 9}}, {{7}, -1, 9, 1, DType::i64}, {{3, 7}}},
     [](const Tensors& x) -> Tensors { return {put(x[0], x[1], x[2], 1)}; }},
    {"split_flip_expand",
     {{{4, 1, 9}}},
     [](const Tensors& x) -> Tensors {
       const Tensors parts = split(x[0], {2, 3, 4}, -1);
       return {flip(parts[0], 0), expand(parts[2], {4, 3, 4})};
     }},
    {"derived_functions",
     {{{70}, 0.2, 0.8}},
     [](const Tensors& x) -> Tensors {
       const auto formula = [](Scalar a) {
         return tan(a) + asin(a) + 2 * acos(a) + atan(3 * a) + cbrt(a) + log2(a) + log10(a);
       };
       return {map(formula, x[0])};
     }},
    {"encoded_dtypes",
     {{{3, 23}, -7, 7, 0.125}},
     [](const Tensors& x) -> Tensors {
       const auto through = [&](DType dtype) {
         return cast(transpose(cast(x[0].detach(), dtype)), DType::f32);
       };
       return {through(DType::f8e4m3) + through(DType::f4e2m1) + through(DType::i2),
               where(x[0] > 1, x[0], floor(x[0]))};
     },
     false},
});

}  // namespace
}  // namespace trestle::conformance
