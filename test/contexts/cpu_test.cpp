// What the conformance table cannot see: other instruction sets, thread counts, random shapes, and the host's
// state.
#include <gmock/gmock.h>
#include <hwy/targets.h>
#include <omp.h>

#include <limits>
#include <numbers>
#include <random>
#include <thread>

#include "conformance/case.h"
#include "engine/plan.h"
#include "engine/planner/chains.h"
#include "engine/planner/product_loops.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/pool.h"
#include "graph/ops/quantized.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

using conformance::Case;
using conformance::Variant;

TEST(CpuTargets, NarrowerOnesMatchTheReference) {
  for (const int64_t target : {HWY_AVX2, HWY_SCALAR | HWY_EMU128}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    for (const Case& which : conformance::cases())
      EXPECT_EQ(conformance::check(which, Variant::f32, "cpu").value_or(""), "")
          << which.name << " on " << target;
    hwy::SetSupportedTargetsForTest(0);
  }
}

/// Each seed draws one case and one thread count.
class CpuRandom : public ::testing::Test {
 protected:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  int64_t oneOf(const std::vector<int64_t>& values) { return values[random_() % values.size()]; }

  void checkSeeds(int count, const std::function<Case()>& draw) {
    const char* more = std::getenv("TRESTLE_SEEDS");
    for (int seed = 0; seed < (more != nullptr ? std::stoi(more) : count); ++seed) {
      random_.seed(seed);
      const Case which = draw();
      const Variant variant =
          std::array{Variant::f32, Variant::strided, Variant::steady, Variant::bf16}[seed % 4];
      const auto threads = static_cast<int>(oneOf({1, 2, 3, 7, 16}));
      ASSERT_EQ(conformance::check(which, variant, "cpu", threads).value_or(""), "")
          << "seed " << seed << ", " << toString(variant) << ", " << threads << " threads: " << which.name;
    }
  }

 private:
  std::mt19937_64 random_;  // NOLINT(cert-msc*)
};

TEST_F(CpuRandom, Loops) {
  checkSeeds(120, [&] {
    Dims shape;
    Dims broadcast;
    Dims axes;
    for (int64_t rank = between(1, 4); shape.size() < rank;) {
      const int64_t size = oneOf({1, 2, 3, 6, 16, 32, 33, 100, 512, 700, 1025, 2500, 9000});
      if (shape.count() * size > 30000) continue;
      if (between(0, 1) == 1) axes.push_back(shape.size());
      broadcast.push_back(oneOf({1, size}));
      shape.push_back(size);
    }
    Dims order = allAxes(shape.size());
    std::swap(order[-1], order[between(0, shape.size() - 1)]);
    const conformance::Input coarse{shape, -1, 1, 0.25};
    return Case{
        fmt::format("{} with {} over {}", toString(shape), toString(broadcast), toString(axes)),
        {coarse, {broadcast, -1, 1, 0.25}},
        [=](const Tensors& x) -> Tensors {
          const Tensor y = map([](Scalar a, Scalar b) { return a * b + (indexAlong(-1) & 1); }, x[0], x[1]);
          const Tensor shifted = y - max(y, axes);
          return {permute(shifted, order), mean(shifted * x[0], axes), sum(broadcastTo(x[1], shape), axes)};
        }};
  });
}

// As eager ops are: alone in their loops. The steady variant adds no gradients to fuse with.
TEST_F(CpuRandom, LoneOps) {
  for (int seed = 0; seed < 250; ++seed) {
    Dims shape;
    Dims axes;
    for (int64_t rank = between(1, 3); shape.size() < rank;) {
      const int64_t size = oneOf({1, 2, 10, 16, 37, 100, 150, 300, 1000, 2500, 70000});
      if (shape.count() * size > 70000) continue;
      if (between(0, 1) == 1) axes.push_back(shape.size());
      shape.push_back(size);
    }
    Dims order = allAxes(shape.size());
    std::swap(order[-1], order[between(0, shape.size() - 1)]);
    Dims turned;
    for (const int64_t axis : order) turned.push_back(shape[axis]);
    const auto build = [=](const Tensors& x) -> Tensors {
      switch (seed % 6) {
        case 0: return {mean(x[0], axes)};
        case 1: return {max(x[0], axes)};
        case 2: return {sum(x[0] * x[1], axes)};
        case 3: return {sum(x[0], axes) * x[3]};
        case 4: return {sum(x[4] * x[0], axes)};
        default: return {x[0] + permute(x[2], order)};
      }
    };
    Dims rows = shape;
    for (const int64_t axis : axes) rows[axis] = 1;
    const DType dtype = std::array{DType::f32, DType::f64, DType::i32, DType::bf16}[between(0, 3)];
    Case which{"", {{shape}, {shape}, {turned}, {rows}, {shape.with(-1, 1)}}, build};
    for (conformance::Input& input : which.inputs) input = {input.shape, -9, 9, 1, dtype};
    ASSERT_EQ(conformance::check(which, Variant::steady, "cpu", static_cast<int>(between(1, 3))).value_or(""),
              "")
        << "seed " << seed << ": " << toString(TensorType{dtype, shape}) << " over " << toString(axes);
  }
}

TEST_F(CpuRandom, Products) {
  checkSeeds(60, [&] {
    const auto size = [&] { return oneOf({1, between(2, 20), between(21, 130), between(161, 300)}); };
    const int64_t k = size();
    const Dims a{oneOf({1, 1, 3}), size(), k};
    const Dims b{oneOf({1, a[0]}), k, size()};
    return Case{toString(a) + " by " + toString(b), {{a}, {b}, {{b[2]}}}, [](const Tensors& x) -> Tensors {
                  return {matmul(x[0], x[1]) + x[2]};
                }};
  });
}

// Without gradients, so that GELU is the product's epilogue; deep ones are divided along their depth too.
TEST_F(CpuRandom, ProductsWithGelu) {
  for (int seed = 0; seed < 30; ++seed) {
    const Dims a{oneOf({1, 7, 110}), oneOf({5, 70, 1300})};
    const Dims b{a[1], oneOf({3, 64, 150})};
    const Case which{"", {{a}, {b, -0.2, 0.2}, {{b[1]}}}, [](const Tensors& x) -> Tensors {
                       const auto gelu = [](Scalar v) { return 3 * v * (1 + erf(v * std::sqrt(0.5))); };
                       return {map(gelu, matmul(x[0], x[1]) + x[2])};
                     }};
    ASSERT_EQ(conformance::check(which, Variant::steady, "cpu", static_cast<int>(between(1, 5))).value_or(""),
              "")
        << toString(a) << " by " << toString(b);
  }
}

TEST(CpuWinograd, StreamsAKeptFilter) {
  const Case which{"", {{{1, 144, 14, 14}}, {{128, 144, 3, 3}}}, [](const Tensors& x) -> Tensors {
                     return {conv2d(x[0], x[1], {.size = {3, 3}, .padBefore = {1, 1}, .padAfter = {1, 1}})};
                   }};
  for (const int threads : {2, 3})
    EXPECT_EQ(conformance::check(which, Variant::steady, "cpu", threads).value_or(""), "") << threads;
}

TEST_F(CpuRandom, Convolutions) {
  checkSeeds(60, [&] {
    Window window{.size = {oneOf({1, 3}), 3},
                  .padBefore = {between(0, 3), between(0, 2)},
                  .padAfter = {between(0, 2), between(0, 3)}};
    const bool tiled = between(0, 1) == 1;
    if (!tiled) {
      window.size = {between(1, 4), between(1, 4)};
      window.stride = {between(1, 3), between(1, 2)};
      window.dilation = {between(1, 2), oneOf({1, 1, 2})};
    }
    const auto channels = [&] { return tiled ? oneOf({16, 16, 48, 144}) : oneOf({1, 2, 3, 7, 20, 70}); };
    const int64_t filters = channels();
    Dims image{between(1, 5), channels(), between(7, 14), between(7, 40)};
    for (const int axis : {3, 0, 2}) {
      if (image.count() * filters > 300000) image[axis] = axis == 0 ? 2 : 7;
    }
    return Case{fmt::format("{} by {} filters, {}", toString(image), filters, toString(window.attrs())),
                {{image}, {{filters, image[1], window.size[0], window.size[1]}}, {{1, filters, 1, 1}}},
                [=](const Tensors& x) -> Tensors { return {conv2d(x[0], x[1], window) + x[2]}; }};
  });
}

TEST_F(CpuRandom, GroupedConvolutions) {
  checkSeeds(60, [&] {
    const auto pair = [&](int64_t low, int64_t high) { return Dims{between(low, high), between(low, high)}; };
    const Window window{pair(1, 4), pair(1, 3), pair(1, 2), pair(0, 4), pair(0, 4)};
    const bool depthwise = between(0, 1) == 1;
    const int64_t groups = depthwise ? oneOf({2, 7, 16, 35, 64}) : between(2, 3);
    const auto width = [&] { return depthwise ? groups : groups * oneOf({1, 2, 5, 16}); };
    const int64_t channels = width();
    const int64_t filters = width();
    const Dims image{between(1, 4), channels, between(7, 20), between(7, 40)};
    return Case{
        fmt::format("{} by {} filters in {} groups, {}", toString(image), filters, groups,
                    toString(window.attrs())),
        {{image}, {{filters, channels / groups, window.size[0], window.size[1]}}, {{1, filters, 1, 1}}},
        [=](const Tensors& x) -> Tensors { return {conv2d(x[0], x[1], window, groups) + x[2]}; }};
  });
}

TEST_F(CpuRandom, Recurrences) {
  std::vector<Case> loops = conformance::cases();
  std::erase_if(loops, [](const Case& which) {
    return !which.name.starts_with("lstm_") && !which.name.starts_with("gru_");
  });
  ASSERT_FALSE(loops.empty());
  checkSeeds(30, [&] { return loops[between(0, std::ssize(loops) - 1)]; });
}

TEST(CpuChains, MatchTheReferenceOnAnyThreadCount) {
  int found = 0;
  for (const Case& which : conformance::cases()) {
    if (!which.name.starts_with("chain_")) continue;
    ++found;
    const Schedule schedule =
        makeSchedules(conformance::Instance(which, Variant::steady, "cpu").program).step;
    EXPECT_TRUE(std::ranges::any_of(schedule.tasks, [](const Task& task) {
      return task.call.op == &chainOp;
    })) << which.name;
    for (const int threads : {1, 3, 16})
      EXPECT_EQ(conformance::check(which, Variant::steady, "cpu", threads).value_or(""), "")
          << which.name << " on " << threads;
  }
  EXPECT_GT(found, 0);
}

TEST(CpuProductLoops, MatchTheReferenceOnAnyThreadCount) {
  int64_t found = 0;
  for (const Case& which : conformance::cases()) {
    if (!which.name.starts_with("outer_update_")) continue;
    const Schedule schedule =
        makeSchedules(conformance::Instance(which, Variant::steady, "cpu").program).step;
    found +=
        std::ranges::count(schedule.tasks, &productLoopOp, [](const Task& task) { return task.call.op; });
    for (const int threads : {1, 3, 16})
      EXPECT_EQ(conformance::check(which, Variant::steady, "cpu", threads).value_or(""), "")
          << which.name << " on " << threads;
  }
  EXPECT_EQ(found, 3);
}

TEST(CpuProductLoops, UpdateAWeightAfterItsLastReader) {
  const auto trained = [](const std::string& engine) {
    const SiteScope scope(Site{"test", engine});
    const TensorType type{DType::f32, {250, 270}};
    const auto weight = std::make_shared<Variable>("weight", type);
    const auto moment = std::make_shared<Variable>("moment", type);
    const Tensor x = mapAll({DType::f32, {5, 250}}, {}, [](const Scalars&) {
      return sin((indexAlong(-1) + indexAlong(-2)).to(DType::f32));
    });
    const Tensor y = map(sigmoid, matmul(x, weight->tensor()));
    const Tensor next = moment->tensor() * 0.5 + matmul(transpose(x), y) * 0.01;
    const Program program{.outputs = {matmul(y, transpose(weight->tensor()))},
                          .updates = {{moment, next}, {weight, weight->tensor() - next}}};
    Runtime runtime;
    Plan plan(runtime, program);
    EXPECT_EQ(std::ranges::count(plan.schedule().tasks, &productLoopOp,
                                 [](const Task& task) { return task.call.op; }),
              engine == "cpu" ? 1 : 0);
    for (const auto& variable : {weight, moment})
      write(runtime, *variable, Array(type.shape, std::vector(type.shape.count(), 0.01F)));
    for (int step = 0; step < 3; ++step) plan.run();
    return fetch(plan, 0, program.outputs[0].type()).toVector<float>();
  };
  EXPECT_THAT(trained("cpu"), ::testing::Pointwise(::testing::FloatNear(1e-3F), trained("reference")));
}

/// Random formulas, some of whose values are outputs too, on shapes that relays take whole, in part or not at
/// all.
TEST_F(CpuRandom, Relays) {
  checkSeeds(120, [&] {
    const Dims shape{oneOf({1, 4, 37, 130}), oneOf({32, 128, 256, 384, 1280})};
    std::vector<Dims> steps(between(2, 80));
    for (int64_t known = 4; Dims& step : steps) {
      step = {between(0, 7), oneOf({known - 1, between(0, known - 1)}), between(0, known - 1),
              between(0, known - 1)};
      ++known;
    }
    return Case{fmt::format("{} steps on {}", steps.size(), toString(shape)),
                {{shape}, {{1, shape[1]}}, {{shape[0], 1}}, {shape}},
                [=](const Tensors& x) -> Tensors {
                  Tensors values = x;
                  for (const Dims& step : steps) {
                    const auto formula = [&](Scalar a, Scalar b, Scalar c) {
                      return std::array{
                          (a + b) * 0.5,    a * b,           (c - a * b) * 0.5,  (a * b + c) * 0.5, tanh(a),
                          sigmoid(a) - 0.5, a / (b * b + 1), sqrt(a * a + 1) - 1}[step[0]];
                    };
                    values.push_back(mapAs({computeType(x[0].dtype()), shape}, formula, values[step[1]],
                                           values[step[2]], values[step[3]]));
                  }
                  return {values.back(), values[values.size() / 2], mean(values[values.size() - 2], {0})};
                }};
  });
}

TEST_F(CpuRandom, Pooling) {
  checkSeeds(40, [&] {
    const Dims size{between(1, 3), between(1, 3)};
    const auto padding = [&] { return Dims{between(0, size[0] - 1), between(0, size[1] - 1)}; };
    Window window{.size = size, .stride = size};
    if (between(0, 2) > 0) window = {size, {between(1, 3), between(1, 3)}, {1, 1}, padding(), padding()};
    const Dims image{between(1, 4), oneOf({1, 6, 16, 35}), oneOf({3, 6, 12, 13}), oneOf({3, 6, 12, 13})};
    return Case{
        toString(image) + " " + toString(window.attrs()), {{image}}, [=](const Tensors& x) -> Tensors {
          return {maxPool(x[0], window), averagePool(x[0], window)};
        }};
  });
}

class Cpu : public ::testing::Test {
 protected:
  static Array noise(const Dims& shape) {
    std::mt19937 random(1);  // NOLINT(cert-msc*)
    std::vector<float> values(shape.count());
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return {shape, values};
  }

  const SiteScope scope{Site{"test", "cpu"}};
};

TEST_F(Cpu, LongSumsKeepTheirDigits) {
  for (const Dims& shape : {Dims{20000000, 1}, Dims{100000, 200}}) {
    const Tensor x = placeholder({DType::f32, shape});
    const Array total = evaluate({sum(x, {0})}, {{x, Array(shape, std::vector(shape.count(), 0.1F))}})[0];
    EXPECT_NEAR(total.toVector<double>().back() / static_cast<double>(shape[0]), 0.1, 1e-6);
  }
}

TEST_F(Cpu, SigmoidAndTanhKeepTheirDigitsEverywhere) {
  std::vector<float> values{0, INFINITY, -INFINITY, 1e30F, -1e30F};
  for (double x = 1e-30; x < 200; x *= 1.003)
    values.insert(values.end(), {static_cast<float>(x), static_cast<float>(-x)});
  values.push_back(NAN);
  const Dims shape{std::ssize(values)};
  const Feed x{placeholder({DType::f32, shape}), Array(shape, values)};
  const auto results =
      evaluate({map(sigmoid, x.placeholder), map([](Scalar v) { return tanh(v); }, x.placeholder)}, {x});
  const auto sigmoids = results[0].toVector<double>();
  const auto tangents = results[1].toVector<double>();
  for (size_t i = 0; i + 1 < values.size(); ++i) {
    const double value = values[i];
    const double expected = 1 / (1 + std::exp(-value));
    ASSERT_NEAR(sigmoids[i], expected, (4e-7 * expected) + 2e-38) << value;
    ASSERT_NEAR(tangents[i], std::tanh(value), 4e-7 * std::abs(std::tanh(value))) << value;
  }
  EXPECT_TRUE(std::isnan(sigmoids.back()) && std::isnan(tangents.back()));
}

TEST_F(Cpu, GeluGoesWithItsProductAndKeepsItsDigits) {
  std::vector<float> values{NAN, INFINITY, 0, 1e30F, -1e30F};
  for (double x = 1e-30; x < 200; x *= 1.003)
    values.insert(values.end(), {static_cast<float>(x), static_cast<float>(-x)});
  const Dims shape{2, std::ssize(values)};
  values.resize(shape.count());
  const Feed x{placeholder({DType::f32, shape}), Array(shape, values)};
  const auto activated = [&](double divisor) {
    return map([&](Scalar v) { return v * (erf(v / divisor) + 1) * 0.5; },
               matmul(full({DType::f32, {1, 2}}, 1), x.placeholder));
  };
  const auto tasks = [&](const Tensor& y) {
    return makeSchedules({.inputs = {x.placeholder}, .outputs = {y}}).step.tasks.size();
  };
  EXPECT_LT(tasks(activated(std::numbers::sqrt2)), tasks(activated(1.4)));
  const auto results = evaluate({activated(std::numbers::sqrt2)}, {x})[0].toVector<double>();
  EXPECT_TRUE(std::isnan(results[0]));
  EXPECT_EQ(results[1], INFINITY);
  for (size_t i = 2; i < results.size(); ++i) {
    const double value = values[i];
    ASSERT_NEAR(results[i], value * std::erfc(-value / std::numbers::sqrt2) / 2,
                4e-7 * std::min(std::abs(value), std::max(value, 1.0)))
        << value;
  }
}

TEST_F(Cpu, SumsDoNotDependOnTheThreadCount) {
  const Feed x{placeholder({DType::f32, {9001, 70}}), noise({9001, 70})};
  const auto sums = [&](int threads) {
    const auto results =
        evaluate({sum(x.placeholder, {0}), sumAll(x.placeholder)}, {x}, {.threads = threads});
    return std::pair(results[0].toVector<float>(), results[1].toVector<float>());
  };
  EXPECT_EQ(sums(1), sums(5));
}

TEST_F(Cpu, AStoredProductsRowDependsOnNeitherBatchNorThreads) {
  using enum Quantization;
  const Feed x{placeholder({DType::f32, {150, 512}}), noise({150, 512})};
  for (const Quantization quantization : {none, q4_0, q4_1, q5_0, q8_0, q4_k, q6_k}) {
    const BlockInfo& block = info(quantization);
    // Without this bit every f16 is finite.
    const auto byte = [] { return (indexAlong(-1) * 37 + indexAlong(-2) * 11) & 0xbf; };
    const Tensor bytes = mapAs({DType::u8, {200, 512 / block.elements * block.bytes}}, byte);
    const StoredMatrix matrix{quantization == none ? cast(bytes, DType::bf16) : bytes, quantization};
    const auto lastRow = [&](int64_t rows, int threads) {
      const Tensor y = storedProduct(slice(x.placeholder, 0, 150 - rows, 150), {matrix});
      return evaluate({slice(y, 0, rows - 1, rows)}, {x}, {.threads = threads})[0].toVector();
    };
    const std::vector<float> alone = lastRow(1, 1);
    for (const auto& [rows, threads] : {std::pair(4, 3), {7, 2}, {150, 1}, {150, 6}})
      EXPECT_EQ(lastRow(rows, threads), alone) << block.name << ", " << rows << " rows";
  }
}

TEST_F(Cpu, ANanSurvivesRoundingToEightBits) {
  Feed x{placeholder({DType::f32, {2, 64}}), Array(DType::f32, {2, 64})};
  x.values.values<float>()[37] = NAN;
  const Tensor y = storedProduct(x.placeholder, {{full({DType::u8, {1, 68}}, 49), Quantization::q8_0}});
  EXPECT_THAT(evaluate({y}, {x})[0].toVector(), ::testing::ElementsAre(::testing::IsNan(), 0));
}

TEST_F(Cpu, AttentionGivesAQueryTheSameBitsInAChunkAsAlone) {
  constexpr int64_t length = 640;
  const Feed all{placeholder({DType::f32, {1, 8, length, 88}}), noise({1, 8, length, 88})};
  for (const DType dtype : {DType::f32, DType::f16}) {
    const auto lastQuery = [&](int64_t fresh, int threads) {
      const auto heads = [&](int64_t first, int64_t last) {
        return cast(slice(all.placeholder, 1, first, last), dtype);
      };
      const auto newest = [&](const Tensor& x) { return slice(x, 2, length - fresh, length); };
      const auto paged = [](const Tensor& x) { return transpose(reshape(x, {2, -1, 16, 88}), 0, 1); };
      const Past past{paged(heads(4, 6)), paged(heads(6, 8)),
                      mapAs({DType::i64, {1, length / 16}}, [] { return indexAlong(-1); }),
                      full({DType::i64, {1}}, static_cast<double>(length - fresh))};
      const Tensor y = cachedAttention(newest(heads(0, 4)), newest(heads(4, 6)), newest(heads(6, 8)), past,
                                       {0.3, true, 600});
      return evaluate({slice(y, 2, fresh - 1, fresh)}, {all}, {.threads = threads})[0].toVector();
    };
    const std::vector<float> alone = lastQuery(1, 1);
    for (const auto& [fresh, threads] : {std::pair(1, 3), {3, 2}, {5, 7}, {130, 1}, {130, 3}})
      EXPECT_EQ(lastQuery(fresh, threads), alone) << fresh << " rows, " << threads << " threads";
  }
}

TEST_F(Cpu, UpdatesInPlaceReadTheOldValues) {
  const TensorType type{DType::f32, {4096}};
  const auto a = std::make_shared<Variable>("a", type);
  const auto b = std::make_shared<Variable>("b", type);
  const Tensor both = a->tensor() + b->tensor();
  Runtime runtime;
  Plan plan(runtime, {.updates = {{a, both * 2}, {b, both * a->tensor()}}});
  write(runtime, *a, Array(type.shape, std::vector(4096, 3.0F)));
  write(runtime, *b, Array(type.shape, std::vector(4096, 4.0F)));
  plan.run();
  EXPECT_EQ(read(runtime, *a).toVector<float>(), std::vector(4096, 14.0F));
  EXPECT_EQ(read(runtime, *b).toVector<float>(), std::vector(4096, 21.0F));
}

TEST_F(Cpu, ANanSurvivesAFusedRelu) {
  const Window window{.size = {3, 3}, .padBefore = {1, 1}, .padAfter = {1, 1}};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Feed x{placeholder({dtype, {4, 16, 16, 16}}),
                 Array({4, 16, 16, 16}, std::vector(16384, NAN)).to(dtype)};
    const Tensor image = conv2d(x.placeholder, full({dtype, {16, 16, 3, 3}}, 1), window);
    const Tensor product = matmul(x.placeholder, full({dtype, {16, 16}}, 1));
    for (const Array& y : evaluate({map(relu, image), map(relu, product)}, {x}))
      EXPECT_TRUE(std::ranges::all_of(y.toVector<float>(), [](float value) { return std::isnan(value); }));
  }
}

TEST_F(Cpu, ABatchOfEveryOtherRowIsMultipliedInBf16) {
  const Case which{"every other row",
                   {{{4, 65, 64}}, {{4, 64, 64}}},
                   [](const Tensors& x) -> Tensors { return {matmul(slice(x[0], 1, 0, 65, 2), x[1])}; },
                   false};
  EXPECT_EQ(conformance::check(which, Variant::bf16, "cpu").value_or(""), "");
}

TEST_F(Cpu, LeavesTheHostsSettingsAlone) {
  const int threads = omp_get_max_threads();
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Feed x{placeholder({dtype, {200, 200}}), noise({200, 200}).to(dtype)};
    evaluate({matmul(x.placeholder, x.placeholder) * 2}, {x}, {.threads = threads + 1});
  }
  EXPECT_EQ(omp_get_max_threads(), threads);
  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 2, 0);
}

TEST_F(Cpu, ThreadsOfTheHostDoNotDisturbEachOther) {
  const auto product = [] {
    const SiteScope own(Site{"test", "cpu"});
    const Feed x{placeholder({DType::f32, {200, 200}}), noise({200, 200})};
    return evaluate({sum(matmul(x.placeholder, x.placeholder), {0})}, {x}, {.threads = 3})[0]
        .toVector<float>();
  };
  const std::vector<float> expected = product();
  const auto repeat = [&] {
    for (int i = 0; i < 20; ++i) EXPECT_EQ(product(), expected);
  };
  const std::jthread first(repeat);
  const std::jthread second(repeat);
}

}  // namespace
}  // namespace trestle::test
