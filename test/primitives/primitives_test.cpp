// The primitives against plain loops. nvcc compiles this file too, and that program also tests on cuda.
#include "tensor/primitives.h"

#include <cmath>
#include <numeric>
#include <random>

#include "tensor/tensor.h"
#include "test/support/engines.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

using namespace primitives;

#ifdef __CUDACC__
const std::vector<std::string> engines{"cpu", "cuda"};
#else
const std::vector<std::string> engines{"cpu"};
#endif

/// Products wrap, so they are exact. They do not commute.
struct Matrix {
  uint32_t a = 1, b = 0, c = 0, d = 1;  // NOLINT(readability-isolate-declaration)

  constexpr Matrix operator*(const Matrix& m) const {
    return {(a * m.a) + (b * m.c), (a * m.b) + (b * m.d), (c * m.a) + (d * m.c), (c * m.b) + (d * m.d)};
  }
  bool operator==(const Matrix&) const = default;
};

/// Its size is not a power of two.
using Colour = std::array<uint8_t, 3>;

struct Minimum {
  constexpr float operator()(float a, float b) const { return b < a ? b : a; }
};

/// Calls action(index) for each index of the shape, in row-major order.
void forEach(const Dims& shape, const auto& action) {
  Dims index = Dims::filled(shape.size(), 0);
  for (bool more = shape.count() > 0; more; more = advance(index, shape)) action(index);
}

/// A view into an engine's memory, and a copy of that memory on the host.
template <class T>
struct Sample {
  std::vector<T> values;
  Buffer<T> memory;
  View<T> view = memory;

  int64_t offset(const Dims& index) const { return (view.data - memory.data) + dot(index, view.strides); }
  T operator[](const Dims& index) const { return values[offset(index)]; }
};

class Primitives : public OnEveryEngine {
 protected:
  static Context& context() { return engineNamed(engine()); }
  int64_t below(int64_t limit) { return static_cast<int64_t>(random() % limit); }

  /// Sizes at the edges of packs, warps and parts, with now and then an empty axis.
  Dims anyShape(int64_t rank) {
    constexpr std::array sizes{1,  2,  3,   4,   5,    8,    15,   16,    17,    32,
                               33, 64, 100, 257, 1024, 1031, 4100, 20000, 70001, 140000};
    for (;;) {
      Dims shape;
      while (shape.size() < rank)
        shape.push_back(below(60) == 0 ? 0 : sizes[below(rank > 3 ? 7 : sizes.size())]);
      if (shape.count() < 300000) return shape;
    }
  }

  /// Half are row-major. The rest have swapped axes, and perhaps gaps, offsets, flips and repeats.
  template <class Draw, class T = std::invoke_result_t<Draw>>
  Sample<T> sample(const Dims& shape, const Draw& draw, bool mayRepeat = true) {
    const bool plain = below(2) == 0 || shape.empty();
    const auto sometimes = [&] { return !plain && below(4) == 0 ? 1 : 0; };
    Dims starts;
    Dims steps;
    Dims whole;
    for (const int64_t size : shape) {
      starts.push_back(sometimes());
      steps.push_back(1 + sometimes());
      whole.push_back(starts[-1] + ((mayRepeat && sometimes() * sometimes() == 1 ? 1 : size) * steps[-1]));
    }
    std::vector<T> values(whole.count());
    std::ranges::generate(values, draw);
    Sample<T> made{values, {context(), whole, values}};
    Dims order = allAxes(shape.size());
    if (!plain) std::shuffle(order.begin(), order.end(), random);
    made.view.strides = denseStrides(whole, order);
    for (int axis = 0; axis < shape.size(); ++axis) {
      made.view = made.view.slice(axis, starts[axis], whole[axis], steps[axis]);
      if (sometimes() == 1) made.view = made.view.flip(axis);
    }
    made.view = made.view.broadcastTo(shape);
    return made;
  }

  /// Whole numbers, so that sums are exact in any order.
  Sample<float> floats(const Dims& shape, int64_t range = 20) {
    const int64_t lowest = -range / 2;
    return sample(shape, [&] { return static_cast<float>(lowest + below(range)); });
  }

  template <class T>
  static Buffer<T> vector(const std::vector<T>& values) {
    return {context(), {std::ssize(values)}, values};
  }

  static std::string describe(const auto& view) {
    return toString(view.shape) + " by " + toString(view.strides);
  }

  template <int bytes, class Draw>
  void checkCopies(const Draw& draw) {
    for (int round = 0; round < 40; ++round) {
      const Dims shape = anyShape(below(5));
      const auto from = sample(shape, draw);
      auto to = sample(shape, draw, false);
      copy<bytes>(to.view, from.view);
      forEach(shape, [&](const Dims& index) { to.values[to.offset(index)] = from[index]; });
      ASSERT_TRUE(to.memory.toVector() == to.values) << describe(from.view) << " to " << describe(to.view);
    }
  }

  std::mt19937_64 random{1};  // NOLINT(cert-msc*)
};
INSTANTIATE_TEST_SUITE_P(On, Primitives, ::testing::ValuesIn(engines),
                         [](const auto& info) { return info.param; });

/// nvcc takes no lambda for the GPU in a test's own body, which is private.
Buffer<int64_t> weightedSums(const Dims& axes, const View<uint8_t>& x, const View<int32_t>& weights) {
  const auto product = [] TRESTLE_ANYWHERE(uint8_t x, int32_t weight) { return int64_t{x} * weight; };
  return mapReduceOver(axes, product, std::plus(), int64_t{0}, x, weights);
}

TEST_P(Primitives, MapReduceOverAnyAxesMatchesALoop) {
  for (int round = 0; round < 200; ++round) {
    const Dims shape = anyShape(below(round % 10 == 0 ? 9 : 4));
    const auto x = sample(shape, [&] { return static_cast<uint8_t>(random()); });
    const auto weights = sample(shape, [&] { return static_cast<int32_t>(random()); });
    const Sample<float> y = floats(shape);
    Dims axes;
    Dims kept = shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (below(2) == 0) continue;
      axes.push_back(axis - (below(2) * shape.size()));
      kept[axis] = 1;
    }
    std::vector<int64_t> weighted(kept.count());
    std::vector<float> plain(kept.count());
    const Dims strides = broadcastStrides(kept, denseStrides(kept), shape);
    forEach(shape, [&](const Dims& index) {
      weighted[dot(index, strides)] += int64_t{x[index]} * weights[index];
      plain[dot(index, strides)] += y[index];
    });
    const Buffer<int64_t> sums = weightedSums(axes, x.view, weights.view);
    ASSERT_EQ(sums.shape, kept);
    ASSERT_EQ(sums.toVector(), weighted) << describe(x.view) << " over " << toString(axes);
    ASSERT_EQ(reduceOver(axes, std::plus(), 0.F, y.view).toVector(), plain)
        << describe(y.view) << " over " << toString(axes);
  }
}

TEST_P(Primitives, ScansOfMatrixProductsKeepTheirOrder) {
  const auto invertible = [&] {
    const auto x = static_cast<uint32_t>(random());
    return Matrix{1, x, 0, 1} * Matrix{1, 0, x >> 7U, 1};
  };
  for (int round = 0; round < 200; ++round) {
    const Dims shape = round < 8 ? Dims{400001} : anyShape(1 + below(4));
    const Sample<Matrix> x = sample(shape, invertible);
    const int64_t axis = below(shape.size());
    const bool exclusive = below(2) == 0;
    const Dims lineStrides = denseStrides(shape.with(axis, 1)).with(axis, 0);
    std::vector<Matrix> running(shape.with(axis, 1).count());
    std::vector<Matrix> expected;
    forEach(shape, [&](const Dims& index) {
      Matrix& product = running[dot(index, lineStrides)];
      const Matrix before = std::exchange(product, product * x[index]);
      expected.push_back(exclusive ? before : product);
    });
    const Prefix prefix = exclusive ? Prefix::exclusive : Prefix::inclusive;
    ASSERT_TRUE(scan(axis, std::multiplies(), Matrix(), x.view, prefix).toVector() == expected)
        << describe(x.view) << " along " << axis << (exclusive ? ", exclusive" : "");
  }
}

TEST_P(Primitives, MinPlusProductsMatchALoop) {
  for (int round = 0; round < 80; ++round) {
    const Dims shape = anyShape(2);
    const Sample<float> a = floats(shape, 1000000);
    const Sample<float> right = floats({shape[1]}, 1000000);
    const Sample<float> left = floats({shape[0]}, 1000000);
    std::vector<float> rows(shape[0], INFINITY);
    std::vector<float> columns(shape[1], INFINITY);
    forEach(shape, [&](const Dims& at) {
      rows[at[0]] = std::min(rows[at[0]], a[at] + right[{at[1]}]);
      columns[at[1]] = std::min(columns[at[1]], left[{at[0]}] + a[at]);
    });
    ASSERT_EQ(matvec(std::plus(), Minimum(), INFINITY, a.view, right.view).toVector(), rows)
        << describe(a.view);
    ASSERT_EQ(vecmat(std::plus(), Minimum(), INFINITY, left.view, a.view).toVector(), columns)
        << describe(a.view);
  }
}

TEST_P(Primitives, ProductsKeepTheOrderOfTheirFactors) {
  const Buffer<float> a(context(), {1, 1}, {5});
  const Buffer<float> x = vector<float>({3});
  EXPECT_EQ(matvec(std::minus(), Minimum(), INFINITY, a, x).item(), 2);
  EXPECT_EQ(vecmat(std::minus(), Minimum(), INFINITY, x, a).item(), -2);
}

TEST_P(Primitives, FindGivesTheFirstAndLastMatch) {
  for (int round = 0; round < 80; ++round) {
    const Dims shape = anyShape(below(4));
    const int64_t range = 1 + (shape.count() / 3);
    const Sample<float> x = floats(shape, range);
    const Sample<float> y = floats(shape, range);
    std::optional<int64_t> first;
    std::optional<int64_t> last;
    forEach(shape, [&](const Dims& index) {
      if (x[index] == y[index]) last = dot(index, denseStrides(shape));
      if (!first) first = last;
    });
    ASSERT_EQ(findFirst(std::equal_to(), x.view, y.view), first) << describe(x.view);
    ASSERT_EQ(findLast(std::equal_to(), x.view, y.view), last) << describe(x.view);
  }
}

// On cuda, offsets that fit in 32 bits have a kernel of their own.
TEST_P(Primitives, OffsetsMayBeLarge) {
  constexpr int64_t step = int64_t{1} << 33;
  const Positions x = positions(context(), {5, 1000 * step}).slice(1, 0, 1000 * step, step);
  EXPECT_EQ(reduceOver({1}, std::plus(), int64_t{0}, x).toVector()[1], 1499500 * step);
  EXPECT_EQ(reduceOver({0}, std::plus(), int64_t{0}, x).toVector()[999], 14995 * step);
}

// Reading all of these would take days.
TEST_P(Primitives, FindStopsEarly) {
  const Positions all = positions(context(), {2, int64_t{1} << 54});
  const int64_t last = all.shape.count() - 1;
  EXPECT_EQ(findFirst(std::greater(), all, vector<int64_t>({9999999})), 10000000);
  EXPECT_EQ(findLast(std::greater(), vector<int64_t>({last - 9999999}), all), last - 10000000);
}

TEST_P(Primitives, ArgmaxAndArgminTakeTheFirstOfTiesOrTheFirstNan) {
  const auto expected = [](const std::vector<float>& line, bool largest) {
    auto best = std::ranges::find_if(line, [](float value) { return std::isnan(value); });
    if (best == line.end()) best = largest ? std::ranges::max_element(line) : std::ranges::min_element(line);
    return best - line.begin();
  };
  for (int round = 0; round < 80; ++round) {
    const Dims shape = anyShape(1 + below(3));
    if (shape.count() == 0) continue;
    const auto draw = [&] { return below(shape.count()) == 0 ? NAN : static_cast<float>(below(200)); };
    const Sample<float> x = sample(shape, draw);
    const std::optional<int64_t> axis = below(3) == 0 ? std::nullopt : std::optional(below(shape.size()));
    const Dims kept = axis ? shape.with(*axis, 1) : Dims::filled(shape.size(), 1);
    const Dims strides = broadcastStrides(kept, denseStrides(kept), shape);
    std::vector<std::vector<float>> lines(kept.count());
    forEach(shape, [&](const Dims& index) { lines[dot(index, strides)].push_back(x[index]); });
    const bool largest = below(2) == 0;
    const std::vector<int64_t> found = (largest ? argmax(x.view, axis) : argmin(x.view, axis)).toVector();
    ASSERT_EQ(found.size(), lines.size());
    for (size_t i = 0; i < lines.size(); ++i)
      ASSERT_EQ(found[i], expected(lines[i], largest)) << describe(x.view);
  }
  EXPECT_EQ(argmax(vector<float>({-INFINITY, -INFINITY})).item(), 0);
  EXPECT_EQ(argmax(vector<float>({-1, -0.F, 0, -2})).item(), 1);
  EXPECT_EQ(argmin(vector<float>({1, 0, -0.F, -1, -3, -2})).item(), 4);
  EXPECT_EQ(argmax(vector<uint32_t>({1, UINT32_MAX, 0, UINT32_MAX})).item(), 1);
  EXPECT_EQ(argmin(vector<int8_t>({1, -7, 0, -7})).item(), 1);
  EXPECT_EQ(argmin(vector<double>({1, -7, NAN, -8, NAN})).item(), 2);
  EXPECT_EQ(argmax(Buffer<float>(context(), {0, 5}), 1).shape, (Dims{0, 1}));
}

TEST_P(Primitives, CopiesOfEveryWidthWriteTheirViewAndNothingElse) {
  const auto byte = [&] { return static_cast<uint8_t>(random()); };
  checkCopies<0>(byte);
  checkCopies<4>(byte);
  checkCopies<0>([&] { return static_cast<float>(below(1000)); });
  checkCopies<32>([&] { return static_cast<float>(below(1000)); });
  checkCopies<0>([&] { return Colour{byte(), byte(), byte()}; });
}

TEST_P(Primitives, ACopyMayOverlapItsSource) {
  const Buffer<float> x = vector<float>({1, 2, 3, 4, 5});
  copy(x, x.flip(0));
  copy(x.slice(0, 1, 5), x.slice(0, 0, 4));
  EXPECT_EQ(x.toVector(), (std::vector<float>{5, 5, 4, 3, 2}));
}

// One running total in f32 would stop growing at 2^21.
TEST_P(Primitives, LongFloatSumsStayAccurate) {
  constexpr int64_t count = 30000000;
  const Buffer<float> tenth = vector<float>({0.1F});
  const double exact = count * double{0.1F};
  EXPECT_NEAR(reduce(std::plus(), 0.F, tenth.broadcastTo({count})).item(), exact, 1e-5 * exact);
  const Buffer<float> row = vector(std::vector(20, 0.1F));
  EXPECT_NEAR(reduceOver({0}, std::plus(), 0.F, row.broadcastTo({count, 20})).toVector()[19], exact,
              1e-5 * exact);
  EXPECT_NEAR(scan(0, std::plus(), 0.F, tenth.broadcastTo({count})).toVector().back(), exact, 1e-4 * exact);
}

TEST_P(Primitives, CountsPassTwoToThe32) {
  const char* full = std::getenv("TRESTLE_FULL");
  if (engine() == "cpu" && (full == nullptr || std::string(full) != "1"))
    GTEST_SKIP() << "it needs 9 GB of memory; TRESTLE_FULL=1 runs it";
  constexpr int64_t count = (int64_t{1} << 32) + 1000;
  const Buffer<uint8_t> one = vector<uint8_t>({1});
  const Buffer<uint8_t> x(context(), {count});
  copy(x, one);
  copy(x.slice(0, count - 7, count - 6), vector<uint8_t>({3}));
  EXPECT_EQ(weightedSums({0}, x, vector<int32_t>({1})).item(), count + 2);
  EXPECT_EQ(argmax(x).item(), count - 7);
  EXPECT_EQ(findFirst(std::greater(), x, one), count - 7);
  for (const Dims& shape : {Dims{1, count}, Dims{2, count / 2}}) {
    const Buffer<uint8_t> sums = scan(1, std::plus<uint8_t>(), uint8_t{0},
                                      View<uint8_t>{x.data, shape, denseStrides(shape), x.engine});
    const Buffer<uint8_t> last(context(), {shape[0], 1});
    copy(last, sums.slice(1, shape[1] - 1, shape[1]));
    EXPECT_EQ(last.toVector().back(), (shape[1] + 2) % 256);
  }
}

TEST_P(Primitives, AViewOfATensorSharesItsMemory) {
  const EngineScope scope(engine());
  const Tensor x = tensor({1.F, 2.F, 3.F, 4.F}, {2, 2});
  const Tensor saved = x * ones({2, 2}).requireGrad();
  EXPECT_EQ(reduceOver({1}, std::plus(), 0.F, viewOf<const float>(transpose(x))).toVector(),
            (std::vector<float>{4, 6}));
  copy(viewOf<float>(x), vector<float>({5, 6}));
  EXPECT_EQ(x.toVector(), (std::vector<float>{5, 6, 5, 6}));
  EXPECT_TRUE(refuses<Error>([&] { saved.sum().backward(); }, {}));
  EXPECT_TRUE(refuses([&] { viewOf<double>(x); }, {"f64", "f32[2, 2]"}));
}

TEST_P(Primitives, MistakesAreNamed) {
  const Buffer<float> a(context(), {2, 3});
  const Buffer<float> x(context(), {2});
  EXPECT_TRUE(refuses([&] { reduceOver({2}, std::plus(), 0.F, a); }, {"[2, 3] has no axis 2"}));
  EXPECT_TRUE(refuses([&] { matvec(std::plus(), Minimum(), 0.F, a, x); }, {"matvec", "[2, 3] and [2]"}));
  EXPECT_TRUE(refuses([&] { findFirst(std::equal_to(), a, x); }, {"[2, 3]", "[2]"}));
  EXPECT_TRUE(refuses([&] { argmax(a.slice(1, 0, 0), 1); }, {"argmax", "[2, 0]"}));
  EXPECT_TRUE(refuses([&] { a.slice(1, 2, 4); }, {"2:4:1", "[2, 3]"}));
  EXPECT_TRUE(refuses([&] { copy(x.broadcastTo({2, 2}), x); }, {"repeats"}));
  EXPECT_TRUE(
      refuses([&] { copy(x, Buffer<float>(engineNamed("reference"), {2})); }, {engine(), "reference"}));
  EXPECT_TRUE(refuses([&] { Buffer<float>(context(), {2}, {1, 2, 3}); }, {"3 values", "[2]"}));
  EXPECT_TRUE(refuses([&] { a.item(); }, {"one element"}));
}

// The reference engine has one thread.
TEST(PrimitivesOnTheHost, ResultsDoNotDependOnTheThreads) {
  std::mt19937 random(2);  // NOLINT(cert-msc*)
  std::vector<float> values(600000);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  for (const Dims& shape : {Dims{1, 600000}, Dims{600, 1000}, Dims{20000, 30}}) {
    const View<float> many{values.data(), shape};
    const View<float> one{values.data(), shape, many.strides, &engineNamed("reference")};
    for (const int axis : {0, 1}) {
      EXPECT_EQ(reduceOver({axis}, std::plus(), 0.F, many).toVector(),
                reduceOver({axis}, std::plus(), 0.F, one).toVector());
      EXPECT_EQ(scan(axis, std::plus(), 0.F, many).toVector(), scan(axis, std::plus(), 0.F, one).toVector());
    }
  }
}

TEST(PrimitivesOnTheHost, OtherDevicesAreRefused) {
  struct Device final : Context {
    std::string detail() const override { return "not the host"; }
    bool isHost() const override { return false; }
  };
  static Device device;
  const auto sum = [] { reduce(std::plus(), 0.F, Buffer<float>(device, {1})); };
  device.name = "npu";
  EXPECT_TRUE(refuses(sum, {"cpu and cuda", "'npu'"}));
#ifndef __CUDACC__
  device.name = "cuda:1";
  EXPECT_TRUE(refuses(sum, {"nvcc", "'cuda:1'"}));
#endif
}

}  // namespace
}  // namespace trestle::test
