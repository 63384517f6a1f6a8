// Pooling, normalisation and softmax.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/norm.h"
#include "graph/ops/pool.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"

namespace trestle::conformance {
namespace {

Case pooling(const std::string& name, const Input& image, const Window& window) {
  return {"pool_" + name,
          {image},
          [=](const Tensors& x) -> Tensors { return {maxPool(x[0], window), averagePool(x[0], window)}; },
          image.step == 0};
}

Tensor channelsLast(const Tensor& x) { return permute(x, {0, 3, 1, 2}); }

Case batchNormalization(const Dims& nhwc, double offset = 0) {
  const Dims channels{1, nhwc[3], 1, 1};
  return {fmt::format("batch_norm_{}_around_{}", toColonString(nhwc), offset),
          {{nhwc, offset - 1, offset + 1}, {channels, 0.5, 2}, {channels}},
          [](const Tensors& x) -> Tensors {
            return {batchNorm(channelsLast(x[0]), x[1], x[2], {0, 2, 3}, 1e-3).y};
          }};
}

Case layerNormalization(const Dims& shape, const Dims& axes) {
  Dims weights = Dims::filled(shape.size(), 1);
  for (const int64_t axis : axes) weights[axis] = shape[axis];
  return {"layer_norm_" + toColonString(shape) + "_over_" + toColonString(axes),
          {{shape}, {weights, 0.5, 2}, {weights}},
          [=](const Tensors& x) -> Tensors { return {layerNorm(x[0], x[1], x[2], axes, 1e-3)}; }};
}

Case rms(int64_t rows, int64_t width, double epsilon) {
  return {fmt::format("rms_norm_{}:{}_epsilon_{}", rows, width, epsilon),
          {{{rows, 1, width}}, {{1, 1, width}, 0.5, 2}},
          [=](const Tensors& x) -> Tensors { return {rmsNorm(x[0], x[1], epsilon)}; }};
}

/// A norm as a block has it, with sums along the rows and across them.
Case residualNorm(int64_t rows, int64_t width) {
  const Dims shape{2, rows / 2, width};
  return {fmt::format("residual_norm_{}:{}", rows, width),
          {{shape}, {{1, 1, width}}, {{1, 1, width}, 0.5, 2}, {{1, 1, width}}},
          [](const Tensors& x) -> Tensors {
            const Tensor stream = x[0] + x[1];
            const Tensor y = layerNorm(stream, x[2], x[3], {2}, 1e-3);
            return {stream, y};
          },
          false};
}

Case classifier(int64_t rows, int64_t classes, double range) {
  return {fmt::format("cross_entropy_{}:{}", rows, classes),
          {{{rows, 1, classes}, -range, range},
           {{rows, 1, 1}, 0, static_cast<double>(classes - 1), 1, DType::i32}},
          [](const Tensors& x) -> Tensors {
            const Tensor targets =
                mapAs(x[0].type(), [](Scalar id) { return equal(id, indexAlong(-1)); }, x[1]);
            return {sumAll(crossEntropy(x[0], targets))};
          }};
}

std::vector<Case> rmsCases() {
  std::vector<Case> table{rms(1100, 96, 1e-5), rms(300, 1024, 1e-6)};
  for (const int64_t width : {1, 2, 7, 32, 33, 64, 127, 256, 576, 1000, 2048, 4099, 8192, 20000}) {
    for (const double epsilon : {1e-6, 1e-3, 1.0}) {
      if (width > 2 || epsilon > 1e-6) table.push_back(rms(5, width, epsilon));
    }
  }
  return table;
}

const Window halving{.size = {2, 2}, .stride = {2, 2}};

const bool added =
    addCases({
        pooling("halving", {{2, 16, 8, 8}}, halving),
        pooling("odd", {{3, 5, 7, 9}}, halving),
        pooling("overlapping", {{2, 19, 7, 7}},
                {.size = {3, 3}, .stride = {2, 2}, .padBefore = {1, 1}, .padAfter = {1, 1}}),
        pooling("padding_at_the_end", {{2, 3, 6, 6}, -2, -1},
                {.size = {3, 2}, .stride = {2, 1}, .padAfter = {1, 1}}),
        pooling("skipping", {{1, 8, 9, 9}}, {.size = {2, 1}, .stride = {3, 4}}),
        pooling("many_taps", {{2, 3, 18, 18}}, {.size = {17, 17}}),
        pooling("ties", {{2, 8, 6, 6}, 0, 1, 0.5}, {.size = {3, 3}}),
        {"pool_flattened",
         {{{8, 32, 20, 20}, -1, 1, 1.0 / 64}},
         [](const Tensors& x) -> Tensors {
           const Tensor rectified = map(relu, x[0] - full({x[0].dtype(), {}}, 1.0 / 128));
           return {reshape(maxPool(rectified, halving), {8, 3200}),
                   reshape(averagePool(x[0], halving), {8, 3200})};
         },
         false},
        {"pool_nan",
         {{{2, 8, 6, 6}, -1, 9, 1, DType::i32}},
         [](const Tensors& x) {
           return apply(maxPoolOp,
                        {mapAs({DType::f32, x[0].shape()}, static_cast<Scalar (*)(Scalar)>(sqrt), x[0])},
                        halving.attrs());
         },
         false},

        batchNormalization({4, 5, 5, 3}),
        batchNormalization({8, 9, 9, 64}),
        batchNormalization({16, 16, 16, 40}),
        batchNormalization({33, 1, 1, 130}),
        batchNormalization({4, 5, 5, 8}, 30),
        {"batch_norm_statistics",
         {{{6, 5, 4, 3}}, {{1, 5, 1, 1}}, {{1, 5, 1, 1}}},
         [](const Tensors& x) -> Tensors {
           const Normalized result = batchNorm(x[0], x[1], x[2], {0, 2, 3}, 1e-5);
           return {result.y, result.mean, result.variance};
         }},
        {"batch_norm_residual",
         {{{4, 6, 6, 32}}, {{1, 32, 1, 1}}, {{1, 32, 1, 1}}, {{4, 6, 6, 32}}},
         [](const Tensors& x) -> Tensors {
           const Tensor y = batchNorm(channelsLast(x[0]), x[1], x[2], {0, 2, 3}, 1e-5).y + channelsLast(x[3]);
           return {mean(map(static_cast<Scalar (*)(Scalar)>(tanh), y), {2, 3})};
         }},
        {"batch_norm_relu_between_products",
         {{{2100, 8}, -1, 1, 0.5}, {{1, 8}, 0.5, 2}, {{1, 8}, -0.1, 0.1}, {{8, 8}}},
         [](const Tensors& x) -> Tensors {
           return {matmul(map(relu, batchNorm(x[0], x[1], x[2], {0}, 1e-5).y), x[3])};
         }},
        layerNormalization({5, 3, 37}, {2}),
        layerNormalization({70, 768}, {1}),
        layerNormalization({2, 4, 3, 5}, {1}),
        layerNormalization({2, 4, 3, 5}, {1, 3}),
        residualNorm(342, 768),
        residualNorm(6602, 40),
        residualNorm(262, 1001),
        {"tallies_without_rows",
         {{{300, 904}, -1, 1, 1.0 / 64}},
         [](const Tensors& x) -> Tensors {
           return {sum(x[0], {0}), max(x[0], {0, 1}), min(x[0], {0}), x[0] * 3};
         },
         false},
        {"tally_across_part_of_a_row",
         {{{270, 8, 128}, -1, 1, 1.0 / 64}},
         [](const Tensors& x) -> Tensors { return {sum(x[0], {1, 2}), sum(x[0], {0, 1})}; },
         false},
        {"tally_of_long_rows",
         {{{140, 8200}, -1, 1, 1.0 / 64}, {{140, 1}, -1, 1, 1.0 / 8}},
         [](const Tensors& x) -> Tensors {
           const Tensor y = (x[0] - max(x[0], {1})) + x[1];
           return {y, min(y, {0, 1})};
         },
         false},
        {"softmax",
         {{{9, 10}, -5, 5}, {{3, 3001}, -5, 5}, {{4, 1}}},
         [](const Tensors& x) -> Tensors { return {softmax(x[0]), softmax(x[1]) * 100, softmax(x[2])}; }},
        classifier(33, 10, 4),
        classifier(5, 1001, 100),
        {"cross_entropy_soft_targets",
         {{{7, 13}, -3, 3}, {{7, 13}, 0, 1}},
         [](const Tensors& x) -> Tensors { return {crossEntropy(x[0], x[1])}; }},
    }) &&
    addCases(rmsCases());

}  // namespace
}  // namespace trestle::conformance
