// What the conformance table does not ask of the cuda engine: its options, its queue, and huge tensors.
#include <future>
#include <random>

#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

class CudaDevice : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = whyUnavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  }
};

Feed randomFeed(const Dims& shape, double range = 1) {
  std::mt19937_64 random(shape.count());
  std::vector<float> values(shape.count());
  for (float& value : values) value = std::uniform_real_distribution<float>(-range, range)(random);
  return {placeholder({DType::f32, shape}), Array(shape, values)};
}

/// Products large enough for the libraries, with their gradients, and a scatter with many collisions.
std::vector<std::vector<float>> libraryWork(const std::string& engine, const RunOptions& options) {
  const SiteScope scope(Site{"work", engine});
  const std::vector<Feed> feeds{randomFeed({4, 32, 12, 12}), randomFeed({32, 32, 3, 3}),
                                randomFeed({100, 128}),      randomFeed({128, 96}),
                                randomFeed({5000, 3}),       randomFeed({5000}, 9)};
  Tensors x;
  for (const Feed& feed : feeds) x.push_back(feed.placeholder);
  Tensors outputs{conv2d(x[0], x[1], {.size = {3, 3}}), matmul(x[2], x[3])};
  for (const Tensor& gradient : gradients(outputs, outputs, {x[0], x[1], x[2], x[3]}))
    outputs.push_back(gradient);
  outputs.push_back(scatterAdd(x[4], cast(x[5], DType::i64), 0, 7));
  std::vector<std::vector<float>> results;
  for (const Array& result : evaluate(outputs, feeds, options)) results.push_back(result.toVector<float>());
  return results;
}

/// The largest of the outputs' errors, each relative to its norm.
double errorOf(const std::vector<std::vector<float>>& results) {
  static const auto exact = libraryWork("reference", {});
  double worst = 0;
  for (size_t output = 0; output < exact.size(); ++output) {
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < exact[output].size(); ++i) {
      error += std::pow(results[output][i] - exact[output][i], 2);
      norm += std::pow(exact[output][i], 2);
    }
    if (!(std::sqrt(error / norm) <= worst)) worst = std::sqrt(error / norm);
    if (std::isnan(worst)) break;
  }
  return worst;
}

TEST_F(CudaDevice, SinglePrecisionIsTrueUnlessTf32IsAskedFor) {
  EXPECT_LT(errorOf(libraryWork("cuda", {.tf32 = true})), 2e-3);
  EXPECT_LT(errorOf(libraryWork("cuda", {})), 1e-5);
}

TEST_F(CudaDevice, DeterministicRunsGiveTheSameBits) {
  const auto first = libraryWork("cuda", {.deterministic = true});
  EXPECT_LT(errorOf(first), 1e-5);
  for (int run = 0; run < 3; ++run) EXPECT_TRUE(libraryWork("cuda", {.deterministic = true}) == first);
}

TEST_F(CudaDevice, ThreadsPlanAndRunAtOnce) {
  std::vector<std::future<double>> errors(4);
  for (auto& error : errors) {
    error = std::async(std::launch::async, [] {
      double total = 0;
      for (int run = 0; run < 5; ++run) total += errorOf(libraryWork("cuda", {}));
      return total;
    });
  }
  for (auto& error : errors) EXPECT_LT(error.get(), 5e-5);
}

TEST_F(CudaDevice, EachStepSeesItsOwnUploadThoughTheHostRunsAhead) {
  const SiteScope scope(Site{"queue", "cuda"});
  constexpr int64_t steps = 40;
  for (const int64_t count : {3, 5'000'000}) {
    const Tensor x = placeholder({DType::i32, {count}});
    const auto total = std::make_shared<Variable>("total", TensorType{DType::i64, {}});
    Runtime runtime;
    Plan plan(runtime, {{x}, {}, {{total, total->tensor() + sumAll(x)}}});
    std::vector<int32_t> values(count);
    for (int step = 1; step <= steps; ++step) {
      std::ranges::fill(values, step);
      plan.feed(0, std::as_bytes(std::span(values)));
      plan.run();
    }
    EXPECT_EQ(read(runtime, *total).toVector<int64_t>()[0], count * steps * (steps + 1) / 2);
  }
}

TEST_F(CudaDevice, SoftmaxOfMoreThanTwoBillionElements) {
  const SiteScope scope(Site{"softmax", "cuda"});
  constexpr int64_t rows = 2097153;
  const Tensor y = softmax(full({DType::bf16, {rows, 1024}}, 0));
  try {
    EXPECT_EQ(evaluate({slice(y, 0, rows - 1, rows)})[0].toVector<float>(), std::vector(1024, 1.0F / 1024));
  } catch (const std::runtime_error& error) {
    if (!std::string_view(error.what()).starts_with("out of memory")) throw;
    GTEST_SKIP() << error.what();
  }
}

TEST_F(CudaDevice, RunningOutOfMemoryLeavesTheEngineUsable) {
  EXPECT_EQ(Engine::Global().getRegisteredContext("cuda").allocate(int64_t{1} << 50), nullptr);
  EXPECT_LT(errorOf(libraryWork("cuda", {})), 1e-5);
}

}  // namespace
}  // namespace trestle::test
