// What the conformance table does not ask of the cuda engine: its options, its queue, and huge tensors.
#include <future>
#include <random>

#include "contexts/cuda/libraries.h"
#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/ops/attention.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "model/inspect.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

class CudaDevice : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = whyUnavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  }
};

bool isHopper() { return cuda::Device::open(0).architecture == 90; }

// NOLINTNEXTLINE(misc-multiple-inheritance)
class RandomShapes : public CudaDevice, public ::testing::WithParamInterface<unsigned> {};
INSTANTIATE_TEST_SUITE_P(Seed, RandomShapes, ::testing::Range(0U, 12U));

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

/// Relative to the norm of `exact`.
double distance(const std::vector<float>& values, const std::vector<float>& exact) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(values[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  return std::isnan(error) ? HUGE_VAL : std::sqrt(error / norm);
}

/// The largest of the outputs' errors.
double errorOf(const std::vector<std::vector<float>>& results, const std::vector<std::vector<float>>& exact) {
  double worst = 0;
  for (size_t output = 0; output < exact.size(); ++output)
    worst = std::max(worst, distance(results[output], exact[output]));
  return worst;
}

double errorOf(const std::vector<std::vector<float>>& libraryResults) {
  static const auto exact = libraryWork("reference", {});
  return errorOf(libraryResults, exact);
}

TEST_F(CudaDevice, SinglePrecisionIsTrueUnlessTf32IsAskedFor) {
  EXPECT_LT(errorOf(libraryWork("cuda", {.tf32 = true})), 2e-3);
  EXPECT_LT(errorOf(libraryWork("cuda", {})), 1e-5);
}

// The values are all positive, so that a bias in the rounding would add up along the keys.
TEST_F(CudaDevice, AttentionOverManyKeysKeepsSinglePrecision) {
  const SiteScope scope(Site{"attention", "cuda"});
  const std::vector<Feed> feeds{randomFeed({1, 2, 200, 48}, 2), randomFeed({1, 2, 8000, 48}, 2),
                                randomFeed({1, 2, 8000, 64})};
  const auto attend = [&](DType dtype, const RunOptions& options) {
    Tensors x;
    for (const Feed& feed : feeds) x.push_back(cast(feed.placeholder, dtype));
    const Tensor y = attention(x[0], x[1], x[2] + 1, {.scale = 0.15});
    const Tensor valueGradient = gradients({y}, {y}, {x[2]})[0];
    std::vector<std::vector<float>> results;
    for (const Array& result : evaluate({y, valueGradient}, feeds, options))
      results.push_back(result.toVector<float>());
    return results;
  };
  const auto exact = attend(DType::f64, {});
  EXPECT_LT(errorOf(attend(DType::f32, {}), exact), 2e-6);
  EXPECT_LT(errorOf(attend(DType::f32, {.tf32 = true}), exact), 2e-3);
}

TEST_F(CudaDevice, DeterministicRunsGiveTheSameBits) {
  const auto first = libraryWork("cuda", {.deterministic = true});
  EXPECT_LT(errorOf(first), 1e-5);
  for (int run = 0; run < 3; ++run) EXPECT_TRUE(libraryWork("cuda", {.deterministic = true}) == first);
}

// A deterministic run takes the first candidate, which is the tiled kernel wherever that applies.
TEST_P(RandomShapes, ATiledConvolutionMatchesTheCpu) {
  if (!isHopper()) GTEST_SKIP() << "the tiled kernel is for Hopper";
  const unsigned seed = GetParam();
  std::mt19937 random(seed);
  const auto pick = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  const Window window{.size = {pick(1, 3), pick(2, 3)},
                      .dilation = {pick(1, 2), 1},
                      .padBefore = {pick(0, 3), pick(0, 1)},
                      .padAfter = {pick(0, 1), pick(0, 2)}};
  const Dims image{seed % 4 == 0 ? 100 : pick(3, 9), 16 * pick(1, 4), pick(16, 37), pick(17, 29)};
  const int64_t filters = seed % 3 == 0 ? 8 * pick(9, 13) : 16 * pick(1, 4);
  const Dims result = window.slide(image).with(1, filters);
  SCOPED_TRACE(toString(image) + toString(result) + toString(window.attrs()));
  const auto run = [&](const std::string& engine) {
    const SiteScope scope(Site{"tiles", engine});
    const std::vector<Feed> feeds{randomFeed(image),
                                  randomFeed({filters, image[1], window.size[0], window.size[1]}),
                                  randomFeed({1, filters, 1, 1}), randomFeed(result)};
    Program program;
    Tensors x;
    for (const Feed& feed : feeds)
      x.push_back(
          cast(program.inputs.emplace_back(feed.placeholder), seed % 2 == 0 ? DType::bf16 : DType::f16));
    const Tensor y = conv2d(x[0], x[1], window);
    program.outputs = {map(relu, y + x[2] + x[3]), gradients({y}, {x[3]}, {x[0]})[0]};
    Runtime runtime({.deterministic = true, .guarded = true});
    Plan plan(runtime, program);
    for (size_t i = 0; i < feeds.size(); ++i) plan.feed(i, feeds[i].values.bytes());
    EXPECT_EQ(std::ranges::count(plan.profile(), "conv2d_tiled", &Plan::Timing::kernel),
              engine == "cuda" ? 1 : 0);
    plan.run();
    return std::array{fetch(plan, 0, y.type()).toVector(), fetch(plan, 1, x[0].type()).toVector()};
  };
  const auto expected = run("cpu");
  const auto got = run("cuda");
  for (size_t output = 0; output < got.size(); ++output) {
    const float allowed = std::ranges::max(expected[output]) * (seed % 2 == 0 ? 2e-2F : 3e-3F);
    const auto isNear = [&](float a, float b) { return std::abs(a - b) <= allowed; };
    EXPECT_EQ(std::ranges::mismatch(got[output], expected[output], isNear).in1 - got[output].begin(),
              std::ssize(got[output]))
        << output;
  }
}

TEST_P(RandomShapes, ANarrowNetworkTrainsInOneKernelAsOnTheCpu) {
  const unsigned seed = GetParam();
  std::mt19937 random(seed);
  const auto pick = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  const std::string precision = std::array{"fp32", "tf32", "bf16", "fp16"}[seed % 4];
  const int batch = std::array{37, 2500, 40001}[seed % 3];
  std::vector layers{fmt::format("input|input_shape={}", pick(1, 70))};
  for (const char* activation : {"tanh", "gelu", "sigmoid"})
    layers.push_back(fmt::format("fully_connected|unit={}|activation={}", pick(2, 70), activation));
  if (seed % 5 < 2)
    layers.emplace_back(seed % 5 == 0 ? "dropout|dropout_rate=0.2" : "layer_normalization|axis=3");
  layers.insert(layers.end(),
                {fmt::format("fully_connected|unit={}", pick(2, 40)), seed < 6 ? "cross_softmax" : "mse"});
  SCOPED_TRACE(fmt::format("{} {} {}", precision, batch, join(layers, " ")));
  const auto change = [&](const std::string& engine) {
    const auto model = modelOf({"engine=" + engine, "precision=" + precision, "epochs=2|loss_scale=256",
                                fmt::format("batch_size={}", batch)},
                               layers);
    model->setOptimizer(createOptimizer("sgd", {"learning_rate=0.3"}));
    model->setDataset(DatasetMode::train, createDataset("random", {fmt::format("samples={}", batch)}));
    std::vector<float> moved = allWeights(*model);
    const double loss = model->train().back().train.loss;
    std::ranges::transform(allWeights(*model), moved, moved.begin(), std::minus());
    if (engine == "cuda" && isHopper()) {  // Other cards may lack the shared memory.
      EXPECT_GE(
          std::ranges::count(benchmark(*model, true, true, 0.001).profile, "stretch", &Plan::Timing::kernel),
          1);
    }
    return std::pair(moved, loss);
  };
  const auto [expected, expectedLoss] = change("cpu");
  const auto [got, loss] = change("cuda");
  const double allowed = std::array{1e-4, 5e-3, 3e-2, 5e-3}[seed % 4];
  EXPECT_NEAR(loss, expectedLoss, allowed * expectedLoss);
  EXPECT_LT(distance(got, expected), allowed);
}

// Timing picks among the forms, so a small case might never run some of them.
TEST_F(CudaDevice, EveryCandidateForAConvolutionGivesTheSameResult) {
  const cuda::Device device = cuda::Device::open(0);
  cuda::CudaStream stream(device, {});
  for (const auto& [channels, window] : std::initializer_list<std::pair<int64_t, Window>>{
           {12, {.size = {3, 2}, .dilation = {1, 2}, .padBefore = {1, 0}, .padAfter = {1, 0}}},
           {16, {.size = {3, 3}, .padBefore = {1, 0}, .padAfter = {1, 0}}},
           {16, {.size = {1, 1}}},
           {16, {.size = {1, 1}, .stride = {2, 2}}},
           {3, {.size = {3, 5}, .stride = {3, 2}, .padBefore = {1, 2}, .padAfter = {1, 2}}}}) {
    const Dims image{3, channels, 9, 10};
    const std::array shapes{image, Dims{24, channels, window.size[0], window.size[1]},
                            window.slide(image).with(1, 24)};
    for (const auto& [op, roles] : {std::pair{&conv2dOp, Dims{0, 1, 2}},
                                    {&conv2dGradInputOp, {2, 1, 0}},
                                    {&conv2dGradFilterOp, {0, 2, 1}}}) {
      Call call{op, window.attrs()};
      Launch launch;
      std::vector<cuda::DeviceMemory> memory;
      for (const int64_t role : roles) {
        Operand operand = Operand::dense({DType::f32, shapes[role]});
        operand.require({0, 2, 3, 1});
        void* address = memory.emplace_back(cuda::allocateDeviceMemory(operand.bytes())).get();
        stream.upload(address, randomFeed(operand.shape).values.bytes().data(), operand.bytes());
        (memory.size() < 3 ? call.inputs : call.outputs).push_back(operand);
        (memory.size() < 3 ? launch.inputs : launch.outputs).push_back(address);
      }
      std::vector<std::vector<float>> results;
      for (const cuda::Candidate& candidate : cuda::convolutionCandidates(call, stream).list) {
        const std::unique_ptr<Kernel> kernel = candidate();
        if (!kernel) continue;
        launch.workspace = memory.emplace_back(cuda::allocateDeviceMemory(kernel->workspaceBytes + 1)).get();
        std::vector<float>& result = results.emplace_back(call.outputs[0].shape.count(), NAN);
        stream.upload(launch.outputs[0], result.data(), call.outputs[0].bytes());
        kernel->prepare(launch);
        kernel->run(launch);
        stream.download(result.data(), launch.outputs[0], call.outputs[0].bytes());
        EXPECT_LT(distance(result, results[0]), 1e-5) << kernel->name << " for " << toString(call);
      }
      EXPECT_GT(results.size(), 2);
    }
  }
}

TEST_F(CudaDevice, QuotientsAndRootsAreWithinTwoLastPlacesOverAllFloats) {
  const SiteScope scope(Site{"formulas", "cuda"});
  std::vector<float> values{0.0F, -0.0F, 1e-45F, 3e-39F, 3e38F, INFINITY, -INFINITY, NAN};
  for (int whole = 1; whole < 256; ++whole) values.push_back(static_cast<float>(whole));
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  while (values.size() < 600) values.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
  const Feed x{placeholder({DType::f32, {600, 1}}), Array({600, 1}, values)};
  const auto results = evaluate(
      {x.placeholder / transpose(x.placeholder), map([](Scalar a) { return sqrt(a); }, x.placeholder)}, {x});
  const auto isRight = [](float got, float exact, float first) {
    if (std::isnan(exact)) return std::isnan(got);
    const bool isWhole =
        std::isnormal(first) && std::abs(exact) < 256 && exact >= 1 && exact == std::floor(exact);
    // Near the subnormals the remainder that refines an estimate is itself lost.
    return std::abs(int64_t{std::bit_cast<int32_t>(got)} - std::bit_cast<int32_t>(exact)) <=
           (isWhole ? 0 : 2);
  };
  int wrong = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    EXPECT_TRUE(isRight(results[1].values<float>()[i], std::sqrt(values[i]), values[i])) << values[i];
    for (size_t j = 0; j < values.size() && wrong < 5; ++j) {
      const float got = results[0].values<float>()[(i * values.size()) + j];
      if (isRight(got, values[i] / values[j], values[i])) continue;
      ADD_FAILURE() << values[i] << " / " << values[j] << " is not " << got;
      ++wrong;
    }
  }
}

TEST_F(CudaDevice, ALargeTableIsUpdatedInTheBackgroundAsOnTheCpu) {
  const auto train = [](const std::string& engine) {
    const auto model =
        modelOf({"batch_size=50|epochs=2", "engine=" + engine},
                {"embedding|input_shape=2|in_dim=100003|out_dim=20|flatten=true",
                 "fully_connected|unit=300|activation=tanh", "fully_connected|unit=300|activation=tanh",
                 "fully_connected|unit=3", "cross_softmax"});
    model->setOptimizer(createOptimizer("adamw", {"learning_rate=0.01|epsilon=0.001|weight_decay=0.5"}));
    model->setDataset(DatasetMode::train, createDataset("random", {"samples=150"}));
    model->train();
    return model->getWeight(model->weightNames()[0]).toVector();
  };
  EXPECT_LT(distance(train("cuda"), train("cpu")), 1e-5);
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
