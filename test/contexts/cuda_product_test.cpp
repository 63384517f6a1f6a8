// Large products with the loops that follow them, in 16 and 8 bits.
#include <gtest/gtest.h>

#include <random>

#include "engine/plan.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scaled_matmul.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"
#include "test/contexts/cuda_plans.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

/// Values are -1, 0 and 1, so that every sum is exact in any order and precision.
struct ProductCase {
  explicit ProductCase(unsigned seed) : seed(seed), random(seed) {
    // Each fills at least four fifths of its last round of tiles.
    rows = (256L * (seed % 3 == 0 ? 33 : 11)) - (16 * pick(0, 9));
    columns = (192L * 6) - (16 * pick(0, 3));
    depth = 16 * pick(1, seed % 2 == 0 ? 5 : 40);
  }

  int64_t pick(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random); }
  bool isFp8() const { return seed >= 8; }

  Tensor input(const Dims& shape, DType dtype, bool turned = false) {
    const Dims stored = turned ? Dims{shape[1], shape[0]} : shape;
    std::vector<float> numbers(shape.count());
    for (float& number : numbers) number = static_cast<float>(random() % 3) - 1;
    values.emplace_back(stored, numbers);
    const Tensor x = cast(program.inputs.emplace_back(placeholder({DType::f32, stored})), dtype);
    return turned ? transpose(x) : x;
  }

  void write(const std::string& engine) {
    const SiteScope scope(Site{"product", engine});
    const DType dtype = seed % 4 == 3 && !isFp8() ? DType::f16 : DType::bf16;
    const DType narrow = seed % 2 == 0 ? DType::f8e4m3 : DType::f8e5m2;
    const Tensor a = input({rows, depth}, isFp8() ? narrow : dtype, seed % 2 == 1);
    const Tensor b = input({depth, columns}, isFp8() ? DType::f8e4m3 : dtype, seed % 4 >= 2);
    const Tensor bias = input({1, columns}, dtype);
    const Tensor other = input({rows, columns}, dtype);
    const Tensor unit = full({DType::f32, {}}, 0.5);
    const Tensor y = (isFp8() ? scaledMatmul(a, b, unit, unit) : matmul(a, b)) + bias;
    const Tensor z =
        map([](Scalar y, Scalar other) { return y * other + (indexAlong(-2) % 3).to(DType::f32); }, y, other);
    // The last shows whether a value that is not stored is still rounded.
    program.outputs = {y, map(sigmoid, y), map([](Scalar y) { return y * 1.01; }, y) - y};
    if (seed % 4 == 0) return;
    program.outputs = {y, sum(z, {0}), max(z, {0, 1})};
    // 448 units are 1.75, so some values are clipped.
    program.outputs.push_back(
        transpose(isFp8() ? inUnits(z, full(unit.type(), 1.0 / 256), DType::f8e4m3) : z));
  }

  unsigned seed;
  std::mt19937 random;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Program program;
  std::vector<Array> values;
};

class CudaProducts : public ::testing::TestWithParam<unsigned> {};
INSTANTIATE_TEST_SUITE_P(Seed, CudaProducts, ::testing::Range(0U, 12U));

TEST_P(CudaProducts, TakeTheirLoopsAndCompile) {
  ProductCase which(GetParam());
  which.write(planningEngine());
  const Schedule schedule = makeSchedules(which.program).step;
  EXPECT_EQ(schedule.tasks.back().call.op->name, "product_loop");
  EXPECT_EQ(schedule.tasks.back().outputs.size(), which.program.outputs.size());
  Programs programs;
  collect(which.program, false, programs);
  if (GetParam() % 5 == 1) expectToCompile(programs, 3);
}

TEST_P(CudaProducts, MatchTheCpu) {
  if (const std::string reason = whyUnavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  const auto run = [](const std::string& engine) {
    ProductCase which(GetParam());
    which.write(engine);
    Runtime runtime({.guarded = true});
    Plan plan(runtime, which.program);
    for (size_t i = 0; i < which.values.size(); ++i) plan.feed(i, which.values[i].bytes());
    plan.run();
    std::vector<std::vector<float>> results;
    for (const Tensor& output : which.program.outputs)
      results.push_back(fetch(plan, results.size(), output.type()).toVector<float>());
    return results;
  };
  const auto expected = run("cpu");
  const auto got = run("cuda");
  for (size_t output = 0; output < got.size(); ++output) {
    // A sigmoid may round to the other neighbour.
    const float allowed = GetParam() % 4 == 0 && output == 1 ? 0x1p-7F : 0;
    const auto isNear = [&](float a, float b) { return std::abs(a - b) <= allowed * std::abs(b); };
    const auto [own, other] = std::ranges::mismatch(got[output], expected[output], isNear);
    EXPECT_TRUE(own == got[output].end())
        << "output " << output << " at " << own - got[output].begin() << ": " << *own << " for " << *other;
  }
}

}  // namespace
}  // namespace trestle::test
