// Matrix products and convolutions, alone and with the maps that become their epilogues.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/norm.h"
#include "graph/ops/pool.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle::conformance {
namespace {

Input coarse(const Dims& shape) { return {shape, -1, 1, 0.25}; }
/// Off the grid that products of coarse values lie on, so a ReLU never sees exactly 0.
Input bias(const Dims& shape) { return {shape, -31.0 / 32, 31.0 / 32, 1.0 / 16}; }

Tensor rectified(const Tensor& x) { return map(relu, x); }

/// With NaNs for its second sample, which a ReLU that follows must not hide.
Tensor spoiled(const Tensor& x) {
  return map([&](Scalar v) { return select(equal(indexAlong(-x.rank()), 1), std::nan(""), v); }, x);
}

Case product(const Dims& a, const Dims& b) {
  return {"matmul_" + toColonString(a) + "_by_" + toColonString(b),
          {{a}, {b}},
          [](const Tensors& x) -> Tensors { return {matmul(x[0], x[1])}; }};
}

/// Three layers as a model has them: the ReLU's gradient follows a product too.
Case perceptron(int64_t batch, const Dims& widths) {
  std::vector<Input> inputs{coarse({batch, 1, 1, widths[0]})};
  for (int i = 1; i < 4; ++i)
    inputs.insert(inputs.end(), {coarse({1, 1, widths[i - 1], widths[i]}), bias({1, 1, 1, widths[i]})});
  return {fmt::format("perceptron_{}_batch_{}", toColonString(widths), batch), inputs,
          [](const Tensors& x) -> Tensors {
            const Tensor hidden = rectified(matmul(x[0], x[1]) + x[2]);
            return {matmul(map(sigmoid, (matmul(hidden, x[3]) + x[4]) * 0.125), x[5]) + x[6]};
          }};
}

Case outerUpdate(int64_t batch, int64_t rows, int64_t columns) {
  return {fmt::format("outer_update_{}_by_{}_batch_{}", rows, columns, batch),
          {coarse({batch, rows}), coarse({batch, columns}), {{rows, columns}}, {{1, 1}}},
          [](const Tensors& x) -> Tensors {
            const Tensor moment = map([](Scalar g, Scalar m) { return m * 0.5 + g * 0.25; },
                                      matmul(transpose(x[0]), x[1]), x[2]);
            return {moment, x[2] - moment * x[3]};
          },
          false};
}

Case convolution(const std::string& name, const Dims& image, int64_t filters, const Window& window,
                 int64_t groups = 1) {
  return {"conv_" + name,
          {{image}, {{filters, image[1] / groups, window.size[0], window.size[1]}}},
          [=](const Tensors& x) -> Tensors { return {conv2d(x[0], x[1], window, groups)}; }};
}

Case convolutionLayer(const std::string& name, const Dims& image, int64_t filters, const Window& window,
                      Scalar (*activation)(Scalar)) {
  return {
      "conv_layer_" + name,
      {coarse(image), coarse({filters, image[1], window.size[0], window.size[1]}), bias({1, filters, 1, 1})},
      [=](const Tensors& x) -> Tensors { return {map(activation, conv2d(x[0], x[1], window) + x[2])}; }};
}

/// A product, a bias, and a batch norm with fixed statistics, which a steady variant folds into the weights.
Case normalized(const std::string& name, const Dims& x, const Dims& weights, const Dims& channels,
                const std::function<Tensor(const Tensor&, const Tensor&)>& multiply) {
  return {
      name + "_normalized",
      {{x}, {weights}, {channels}, {channels}, {channels, 0.5, 2}, {channels}, {channels}},
      [=](const Tensors& in) -> Tensors {
        return {map(sin, normalize(multiply(in[0], in[1]) * 0.25 + in[2], in[3], in[4], in[5], in[6], 1e-3))};
      }};
}

const Window same3x3{.size = {3, 3}, .padBefore = {1, 1}, .padAfter = {1, 1}};

const bool added = addCases({
    {"matmul_heads_inside_rows",
     {{{7, 40, 3, 48}}, {{7, 56, 3, 48}}, {{7, 1, 48, 40}}},
     [](const Tensors& x) -> Tensors {
       const Tensor heads = transpose(x[0], 1, 2);
       return {matmul(heads, permute(x[1], {0, 2, 3, 1})), matmul(heads, x[2])};
     },
     false},
    product({1, 1}, {1, 1}),
    product({7, 13}, {13, 5}),
    product({1, 300}, {300, 17}),
    product({1, 300}, {300, 208}),
    product({7, 1100}, {1100, 144}),
    product({130, 3}, {3, 1}),
    product({9, 1}, {1, 70}),
    product({64, 96}, {96, 128}),
    product({101, 300}, {300, 270}),
    product({5, 3000}, {3000, 20}),
    product({6, 20, 40}, {6, 40, 33}),
    product({3, 2, 5, 7}, {3, 2, 7, 9}),
    product({3, 2, 5, 7}, {7, 9}),
    product({5, 7}, {4, 7, 9}),
    product({3, 1, 5, 7}, {1, 2, 7, 9}),
    product({4, 0}, {0, 3}),
    {"matmul_transposed",
     {{{13, 24}}, {{16, 13}}},
     [](const Tensors& x) -> Tensors { return {matmul(transpose(x[0]), transpose(x[1]))}; }},
{"matmul_uneven_rows", {{{5, 7, 24}}, {{24, 20}}, {{20}}}, [](const Tensors& x) -> Tensors { return {matmul(permute(x[0], {1, 0, 2}), x[1]) + x[2]}; }},
    {"matmul_residual",
     {{{24, 16}}, {{16, 16}}},
     [](const Tensors& x) -> Tensors { return {matmul(x[0], x[1]) + x[0]}; }},
    perceptron(1, {27, 64, 64, 3}),
    perceptron(127, {27, 64, 64, 3}),
    perceptron(129, {27, 64, 64, 3}),
    perceptron(32, {32, 64, 48, 16}),

    convolution("valid", {2, 3, 7, 9}, 5, {.size = {3, 2}}),
    convolution("one_channel", {3, 1, 12, 12}, 6, {.size = {5, 5}}),
    convolution("one_filter", {2, 5, 6, 6}, 1, same3x3),
    convolution("pointwise", {2, 24, 5, 5}, 40, {.size = {1, 1}}),
    convolution("pointwise_strided", {2, 16, 8, 8}, 32, {.size = {1, 1}, .stride = {2, 2}}),
    convolution("wide", {2, 32, 8, 8}, 48, same3x3),
    convolution("strided", {2, 16, 8, 8}, 16,
                {.size = {3, 3}, .stride = {2, 2}, .padBefore = {1, 1}, .padAfter = {1, 1}}),
    convolution("uneven_padding", {2, 3, 6, 7}, 4,
                {.size = {3, 3}, .stride = {2, 2}, .padBefore = {0, 2}, .padAfter = {1, 0}}),
    convolution("large_padding", {1, 2, 3, 3}, 3, {.size = {2, 2}, .padBefore = {3, 3}, .padAfter = {3, 3}}),
    convolution("dilated", {2, 4, 11, 9}, 3, {.size = {3, 2}, .stride = {1, 2}, .dilation = {2, 3}}),
    convolution("dilated_padded", {1, 20, 9, 34}, 20,
                {.size = {4, 4}, .dilation = {2, 1}, .padBefore = {3, 2}, .padAfter = {0, 1}}),
    convolution("skipping", {2, 3, 9, 9}, 3, {.size = {2, 2}, .stride = {3, 3}}),
    convolution("whole_image", {3, 8, 4, 4}, 8, {.size = {4, 4}}),
    convolution("many_tiles", {3, 16, 18, 17}, 16, same3x3),
    convolution("many_tiles_and_channels", {5, 80, 13, 13}, 16,
                {.size = {3, 3}, .padBefore = {0, 3}, .padAfter = {1, 0}}),
    convolution("tiled_rows", {3, 32, 1, 301}, 48, {.size = {1, 3}, .padBefore = {0, 1}, .padAfter = {0, 1}}),
convolution("few_tiled_rows", {2, 16, 2, 42}, 80, {.size = {1, 3}}),
convolution("few_tiles", {7, 80, 4, 4}, 80, same3x3),
    convolution("many_small_images", {23, 64, 4, 4}, 72,
                {.size = {3, 3}, .stride = {2, 2}, .padAfter = {1, 1}}),
    convolution("many_pixels", {4, 2, 33, 30}, 5, {.size = {3, 4}}),
    convolution("one_pixel", {3, 16, 1, 1}, 16, same3x3),
    convolution("grouped", {2, 6, 7, 5}, 9, {.size = {2, 3}, .stride = {2, 1}, .padAfter = {1, 1}}, 3),
convolution("grouped_wide", {3, 64, 8, 8}, 32, same3x3, 2),
convolution("grouped_deep", {2, 140, 18, 18}, 132, {.size = {1, 2}}, 2),
    convolution("depthwise", {3, 40, 9, 10}, 40, same3x3, 40),
convolution("depthwise_strided", {2, 19, 11, 8}, 19, {.size = {5, 3}, .stride = {2, 2}, .dilation = {1, 2}, .padBefore = {2, 0}, .padAfter = {1, 2}}, 19),
convolution("depthwise_many_pixels", {3, 3, 40, 37}, 3, same3x3, 3),
{"conv_depthwise_residual", {coarse({2, 20, 6, 7}), coarse({20, 1, 3, 3}), bias({1, 20, 1, 1})}, [](const Tensors& x) -> Tensors { return {rectified(conv2d(x[0], x[1], same3x3, 20) + x[2] + x[0])}; }},
convolution("depthwise_doubling", {2, 8, 6, 6}, 16, same3x3, 8),
normalized("matmul", {9, 20}, {20, 12}, {12}, matmul),
normalized("conv", {2, 16, 6, 6}, {24, 16, 3, 3}, {1, 24, 1, 1}, [](const Tensor& x, const Tensor& w) { return conv2d(x, w, same3x3); }),
normalized("conv_depthwise", {2, 8, 6, 6}, {8, 1, 3, 3}, {1, 8, 1, 1}, [](const Tensor& x, const Tensor& w) { return conv2d(x, w, same3x3, 8); }),
convolutionLayer("relu", {3, 16, 7, 7}, 24, same3x3, relu),
    convolutionLayer("few_filters", {3, 2, 21, 48}, 3,
                     {.size = {2, 5}, .stride = {1, 2}, .padBefore = {0, 2}, .padAfter = {0, 1}}, relu),
    convolutionLayer("many_tiles", {2, 16, 15, 16}, 16, same3x3, relu),
    convolutionLayer("first", {4, 1, 10, 10}, 32, same3x3, relu),
    convolutionLayer("sigmoid", {2, 6, 8, 8}, 12, {.size = {5, 5}}, sigmoid),
// Large enough for a processor to take a few samples at a time through all the layers.
{"chain_of_images", {{{37, 2, 16, 16}}, {{32, 2, 3, 3}}, {{1, 32, 1, 1}}, {{32, 1, 3, 3}}, {{2048, 5}, -0.1, 0.1}},
[](const Tensors& x) -> Tensors {
const Tensor first = map(sin, conv2d(x[0], x[1], same3x3) + x[2]);
const Tensor pooled = averagePool(conv2d(first, x[3], same3x3, 32) + first, {.size = {2, 2}, .stride = {2, 2}});
return {pooled, map(sin, matmul(reshape(pooled, {37, 2048}), x[4]) * 0.125)}; }, false},
{"chain_of_rows", {{{4099, 3}}, {{3, 70}}, {{70, 4}}},
[](const Tensors& x) -> Tensors {
const Tensor hidden = map(sigmoid, matmul(x[0], x[1]));
const Tensor y = concat({matmul(hidden, x[2]), mean(hidden, {1}), x[0]}, 1);
return {y - mean(y, {0})}; }, false},
// A weight's gradient and its update, which a processor makes a piece at a time.
outerUpdate(40, 301, 250),
outerUpdate(130, 67, 1030),
outerUpdate(2, 72, 1024),
    product({14, 70}, {70, 130}),
    product({97, 20}, {20, 64}),
convolution("planes", {3, 3, 17, 20}, 20, {.size = {3, 3}, .stride = {2, 2}, .padBefore = {1, 1}, .padAfter = {1, 0}}),
    // Past the sizes at which a GPU engine hands over to its libraries, or widens its own tiles.
    product({128, 104}, {104, 96}),
    product({3, 2, 64, 56}, {3, 2, 56, 72}),
    product({3, 1, 64, 56}, {1, 2, 56, 72}),
    product({2, 1, 1, 1, 1, 2, 3, 5}, {5, 4}),
    product({3, 2, 2, 2, 2, 2, 3, 5}, {3, 1, 2, 1, 2, 1, 5, 4}),
    product({130, 1024}, {1024, 10}),
    perceptron(136, {96, 88, 96, 104}),
    {"matmul_large_residual",
     {{{120, 96}}, {{96, 96}}},
     [](const Tensors& x) -> Tensors { return {matmul(x[0], x[1]) + x[0]}; }},
    {"matmul_large_nan",
     {coarse({120, 96}), coarse({96, 96}), bias({96})},
     [](const Tensors& x) -> Tensors { return {rectified(matmul(spoiled(x[0]), x[1]) + x[2])}; },
     false},
    convolution("large_strided", {4, 24, 15, 13}, 32,
                {.size = {3, 3}, .stride = {2, 2}, .padBefore = {0, 1}, .padAfter = {1, 2}}),
    convolution("large_padded_in_front", {4, 32, 8, 9}, 32,
                {.size = {3, 3}, .stride = {2, 1}, .padBefore = {2, 2}, .padAfter = {0, 1}}),
    convolutionLayer("large_uneven", {4, 32, 12, 12}, 32,
                     {.size = {3, 3}, .stride = {2, 2}, .padAfter = {1, 1}}, relu),
    convolution("large_dilated", {2, 32, 12, 12}, 32, {.size = {3, 3}, .dilation = {2, 2}}),
    convolution("large_pointwise", {5, 64, 8, 8}, 56, {.size = {1, 1}}),
    convolutionLayer("large_pointwise", {5, 64, 8, 8}, 56, {.size = {1, 1}}, relu),
{"conv_large_pointwise_residual", {{{5, 64, 8, 8}}, {{64, 64, 1, 1}}}, [](const Tensors& x) -> Tensors { return {conv2d(x[0], x[1], {.size = {1, 1}}) + x[0]}; }},
convolutionLayer("large_first", {4, 3, 16, 16}, 64, same3x3, relu),
    convolutionLayer("large_relu", {2, 32, 8, 8}, 40, same3x3, relu),
    {"conv_large_nan",
     {coarse({2, 32, 8, 8}), coarse({32, 32, 3, 3}), bias({1, 32, 1, 1})},
     [](const Tensors& x) -> Tensors { return {rectified(conv2d(spoiled(x[0]), x[1], same3x3) + x[2])}; },
     false},
    {"conv_transposed", {{{2, 5, 4, 3}}, {{7, 5, 3, 2}}}, [](const Tensors& x) -> Tensors {
       return {conv2dTranspose(x[0], x[1], {.size = {3, 2}, .stride = {2, 3}, .padBefore = {1, 0}})};
     }},
    {"conv_residual",
     {{{2, 16, 6, 6}}, {{16, 16, 3, 3}}},
     [](const Tensors& x) -> Tensors { return {conv2d(x[0], x[1], same3x3) + x[0]}; }},
});

}  // namespace
}  // namespace trestle::conformance
