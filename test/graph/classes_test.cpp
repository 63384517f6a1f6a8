#include "graph/ops/classes.h"

#include <gtest/gtest.h>

#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

TEST(Classes, ManyChunksLoseNothingOfTheTablesGradientInBf16) {
  constexpr int64_t rows = 1024;  // In chunks of 8.
  const Tensor x = placeholder({DType::bf16, {rows, 2}});
  const Tensor table = placeholder({DType::bf16, {2, 2}});
  const Tensor losses = classifyInChunks(classEntropy(matmul(x, table), full({DType::i64, {rows, 1}}, 1)), 1);
  const Tensor slopes = gradients({losses}, {full(losses.type(), 1)}, {table})[0];
  constexpr float value = 1 + 0x3p-7F;
  const std::vector<Feed> feeds{{x, Array({rows, 2}, std::vector(2 * rows, value)).to(DType::bf16)},
                                {table, Array(DType::bf16, {2, 2})}};
  constexpr float total = value * rows / 2;
  EXPECT_EQ(evaluate({slopes}, feeds)[0].toVector<float>(), (std::vector{total, -total, total, -total}));
}

}  // namespace
}  // namespace trestle
