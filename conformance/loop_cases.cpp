// Maps, reductions, rearrangements, and the groups that they fuse into.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/random.h"

namespace trestle::conformance {
namespace {

using Unary = Scalar (*)(Scalar);
using Binary = Scalar (*)(Scalar, Scalar);

Case unary(const std::string& name, Unary formula, double low = -3, double high = 3) {
  return {"map_" + name, {{{3, 67}, low, high}}, [=](const Tensors& x) -> Tensors {
            return {map(formula, x[0])};
          }};
}

Case binary(const std::string& name, Binary formula, double low = -2) {
  return {"map_" + name, {{{5, 37}, low, 2}, {{5, 37}, low, 2}}, [=](const Tensors& x) -> Tensors {
            return {map(formula, x[0], x[1])};
          }};
}

/// Each function at infinities, NaN, zero, and values where a careless approximation overflows.
Tensors extremes(const Tensors& in) {
  const Tensor x = mapAs(
      {DType::f32, in[0].shape()},
      [](Scalar zero) {
        Scalar value = zero;
        double place = 0;
        for (const double special :
             {-HUGE_VAL, -1e30, -200.0, -1.0, 1e-30, 80.0, 1e30, HUGE_VAL, std::nan("")}) {
          value = select(equal(indexAlong(-1), ++place), special, value);
        }
        return value;
      },
      in[0]);
  Tensors outputs;
  for (const Unary formula :
       std::initializer_list<Unary>{exp, expm1, log, log1p, tanh, sigmoid, erf, sqrt, relu,
                                    [](Scalar v) { return maximum(v, 0) + minimum(1, v); }}) {
    // Squashed, so that one large value does not widen the tolerance for the rest.
    outputs.push_back(map(
        [&](Scalar v) {
          return select(abs(formula(v)) < HUGE_VAL, formula(v) / (1 + abs(formula(v))), formula(v));
        },
        x));
  }
  return outputs;
}

Tensors integers(const Tensors& x) {
  const auto formula = [](Scalar a, Scalar b) {
    return select(a < b, (a * 1000003 - b) / (b & 7), (((a << 33) ^ b) | 5) >> 2) + abs(a) % (b + 101) +
           maximum(a, b) * minimum(a, 3);
  };
  return {mapAs({DType::i64, x[0].shape()}, formula, x[0], x[1]), cast(x[0], DType::u8),
          cast(x[1], DType::f32), sum(x[0], {1}), min(x[1], {0})};
}

Tensors randomValues(const Tensors& x) {
  const TensorType type{DType::f32, {3, 5, 7, 11}};
  const auto draw = [&](Scalar (*distribution)(const RandomKey&, Scalar), DType dtype) {
    return mapAs(
        {dtype, type.shape},
        [&](Scalar step) {
          return distribution(foldIn(randomKey(7, "case"), step), position(denseStrides(type.shape)));
        },
        x[0]);
  };
  return {draw(randomBits, DType::u32), draw(randomUniform, DType::f32), draw(randomNormal, DType::f32)};
}

Case reduction(const Dims& shape, const Dims& axes) {
  std::string name = "reduce_" + toColonString(shape) + "_over_" + toColonString(axes);
  return {name,
          {{shape}},
          [=](const Tensors& x) -> Tensors { return {sum(x[0], axes), max(x[0], axes), min(x[0], axes)}; },
          shape.count() < 5000};
}

/// A reduction that feeds a map that feeds another reduction.
Case stages(const Dims& shape, const Dims& axes) {
  return {"stages_" + toColonString(shape) + "_over_" + toColonString(axes),
          {{shape}, {shape}},
          [=](const Tensors& x) -> Tensors {
            const Tensor product = x[0] * x[1];
            const Tensor centred = product - mean(product, axes);
            return {centred, mean(centred * centred, axes) * 3};
          }};
}

const bool added = addCases({
    // Rows of whole vectors, on which a processor keeps values in registers from one step to the next.
    {"loop_in_registers",
     {{{75, 256}, -2, 2, 0.25}, {{1, 256}, -2, 2, 0.25}, {{75, 1}, -2, 2, 0.25}},
     [](const Tensors& x) -> Tensors {
       const Tensor y = map(
           [](Scalar a, Scalar b, Scalar c) {
             return select(a < b, maximum(a, c) * b - c, minimum(-a, b)) +
                    select(a <= c, abs(b), equal(a, b)) + relu(c - a * b);
           },
           x[0], x[1], x[2]);
       const Tensor z =
           map([](Scalar y, Scalar a) { return tanh(y) * sigmoid(a) + exp(a) / sqrt(y * y + 1); }, y, x[0]);
       return {y, z, mean(z, {0}), mean(z * z, {0})};
     },
     false},
    unary("negate", [](Scalar x) { return -x; }),
    unary("abs", abs),
    unary("relu", relu),
    unary("sqrt", sqrt, 0.1, 9),
    unary("exp", exp),
    unary("expm1", expm1),
    unary("log", log, 0.1, 9),
    unary("log1p", log1p, -0.5, 9),
    unary("tanh", tanh),
    unary("sigmoid", sigmoid, -9, 9),
    unary("erf", erf),
    unary("sin", sin, -9, 9),
    unary("cos", cos, -9, 9),
    binary("arithmetic", [](Scalar a, Scalar b) { return (a + b) * a - b / (2 + a * a); }),
    binary("extrema", [](Scalar a, Scalar b) { return maximum(a, b) * 2 + minimum(a, b * 0.5); }),
    binary("compare", [](Scalar a, Scalar b) { return select(a < b, a, b * b) + (a >= 0.25) - equal(a, b); }),
    binary("pow", pow, 0.2),
    {"map_extremes", {{{2, 21}, 0, 0, 1, DType::i32}}, extremes, false},
    {"map_integers",
     {{{7, 19}, -100, 100, 1, DType::i32}, {{7, 19}, -100, 100, 1, DType::i8}},
     integers,
     false},
    {"map_random", {{{1}, 5e9, 6e9, 1, DType::i64}}, randomValues, false},
    {"map_pixels",
     {{{3, 1, 9, 9}, 0, 255, 1, DType::u8}},
     [](const Tensors& x) -> Tensors { return {x[0] * (1.0 / 255)}; },
     false},
    {"map_rounding",
     {{{301}, -100, 100, 0.25}},
     [](const Tensors& x) -> Tensors {
       return {cast(cast(x[0] * 3, DType::bf16) * 0.5, DType::i32), cast(x[0], DType::i8)};
     },
     false},
    {"map_broadcast",
     {{{2, 3, 5, 7}}, {{1, 3, 1, 1}}, {{2, 1, 1, 7}}, {{}}},
     [](const Tensors& x) -> Tensors { return {(x[0] + x[1]) * x[2] - x[3]}; }},
    {"map_outer", {{{130, 1}}, {{1, 257}}}, [](const Tensors& x) -> Tensors { return {x[0] * x[1]}; }},
    {"map_large",
     {{{257, 1031}}, {{1031}}},
     [](const Tensors& x) -> Tensors {
       return {map([](Scalar a, Scalar b) { return tanh(a + b); }, x[0], x[1])};
     }},
    {"map_vectors",
     {{{1100, 256}}, {{256}}},
     [](const Tensors& x) -> Tensors { return {x[0] * x[1], transpose(x[0])}; },
     false},
    {"map_scalar", {{{}}, {{1, 1}}}, [](const Tensors& x) -> Tensors { return {x[0] * x[1]}; }},
    {"map_empty",
     {{{0, 5}}, {{5}}},
     [](const Tensors& x) -> Tensors { return {x[0] + x[1], sum(x[0], {0})}; }},

    reduction({37}, {0}),
    reduction({70001}, {0}),
    reduction({33, 10}, {1}),
    reduction({5, 1031}, {1}),
    reduction({3, 20000}, {1}),
    reduction({1031, 5}, {0}),
    reduction({2100, 64}, {0}),
    reduction({3, 2050}, {0}),
    reduction({5000, 40}, {0}),
    reduction({4, 5, 6, 7}, {0, 2, 3}),
    reduction({4, 5, 6, 7}, {1}),
    reduction({4, 5, 6, 8}, {0, 2}),
    {"reduce_ties",
     {{{9, 40}, -1, 1, 0.5}},
     [](const Tensors& x) -> Tensors { return {max(x[0], {1}), argmax(x[0])}; },
     false},
    {"reduce_nan",
     {{{6, 50}, -1, 9, 1, DType::i32}},
     [](const Tensors& x) -> Tensors {
       const Tensor roots = mapAs({DType::f32, x[0].shape()}, static_cast<Unary>(sqrt), x[0]);
       return {max(roots, {0}), min(roots, {1}), argmax(roots)};
     },
     false},
    stages({7, 33}, {1}),
    stages({3, 5000}, {1}),
    stages({300, 24}, {0}),
    stages({3, 4, 5, 6}, {1, 3}),

    {"views",
     {{{4, 6, 10}}},
     [](const Tensors& x) -> Tensors {
       const Tensor turned = permute(x[0], {2, 0, 1});
       return {reshape(turned, {5, 2, 24}) * 2, reshape(turned, {40, 6}),
               slice(slice(x[0], 2, 1, 10, 3), 0, 1, 3), reshape(slice(x[0], 1, 2, 3), {2, 2, 5, 2})};
     }},
    {"transpose_large", {{{3, 70, 130}}}, [](const Tensors& x) -> Tensors { return {transpose(x[0])}; }},
    {"concat",
     {{{2, 3, 5}}, {{2, 1, 5}}, {{2, 3, 4}}},
     [](const Tensors& x) -> Tensors {
       return {concat({x[0], x[1], x[0]}, 1) * 2, concat({x[0], x[2]}, 2)};
     }},
    {"concat_nested",
     {{{2, 3, 5}}, {{2, 1, 5}}, {{2, 4, 2}}},
     [](const Tensors& x) -> Tensors {
       const Tensor shared = concat({x[1], x[0]}, 1);
       const Tensor inner = concat({x[2], concat({x[0] * 2, x[1]}, 1), shared}, 2);
       return {concat({inner, concat({shared, x[2], shared}, 2)}, 0), shared};
     }},
    {"gelu",
     {{{7, 300}, -6, 6}, {{300}}},
     [](const Tensors& x) -> Tensors {
       const auto gelu = [](Scalar v) { return v * (1 + erf(v * std::sqrt(0.5))) * 0.5; };
       return {map(gelu, x[0]), map([&](Scalar v, Scalar b) { return gelu(v + b) + b; }, x[0], x[1]),
               map([&](Scalar v, Scalar b) { return (3 * gelu(-v)) - b; }, x[0], x[1])};
     }},
    {"gather",
     {{{3, 11, 5}}, {{17}, -2, 12, 1, DType::i32}},
     [](const Tensors& x) -> Tensors {
       return {gather(x[0], x[1], 0), gather(x[0], x[1], 1), gather(x[0], x[1], 2)};
     }},
    {"scatter_add_integers",
     {{{40, 3}, -99, 99, 1, DType::i32}, {{40}, -1, 5, 1, DType::i64}},
     [](const Tensors& x) -> Tensors { return {scatterAdd(x[0], x[1], 0, 5), gather(x[0], x[1], 0)}; },
     false},
    {"scatter_add",
     {{{300, 7}}, {{300}, -1, 9, 1, DType::i64}},
     [](const Tensors& x) -> Tensors {
       return {scatterAdd(x[0], x[1], 0, 9), scatterAdd(transpose(x[0]), x[1], 1, 20)};
     }},
});

}  // namespace
}  // namespace trestle::conformance
