#include "graph/dtype.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "test/support/expect.h"

namespace trestle::test {
namespace {

template <class Narrow>
void checkEveryValueRoundTrips() {
  for (int bits = 0; bits <= 0xffff; ++bits) {
    Narrow value;
    value.bits = static_cast<uint16_t>(bits);
    const auto wide = static_cast<float>(value);
    if (std::isnan(wide)) {
      ASSERT_TRUE(std::isnan(static_cast<float>(Narrow(wide)))) << bits;
    } else {
      ASSERT_EQ(Narrow(wide).bits, bits);
    }
  }
}

TEST(DType, EverySixteenBitFloatRoundTrips) {
  checkEveryValueRoundTrips<Float16>();
  checkEveryValueRoundTrips<BFloat16>();
}

TEST(DType, NarrowingRoundsTiesToEven) {
  EXPECT_EQ(Float16(1.0F).bits, 0x3c00);
  EXPECT_EQ(static_cast<float>(Float16(2049.0F)), 2048);
  EXPECT_EQ(static_cast<float>(Float16(2051.0F)), 2052);
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), INFINITY);
  EXPECT_EQ(Float16(0x1p-25F).bits, 0);
  EXPECT_EQ(Float16(0x3p-25F).bits, 2);
  EXPECT_EQ(static_cast<float>(Float16(0x7ffp-25F)), 0x1p-14F);
  EXPECT_EQ(static_cast<float>(BFloat16(257.0F)), 256);
  EXPECT_EQ(static_cast<float>(BFloat16(259.0F)), 260);
}

TEST(DType, FloatsOutOfRangeSaturate) {
  EXPECT_EQ(convert<int64_t>(1e30F), INT64_MAX);
  EXPECT_EQ(convert<int64_t>(-1e30), INT64_MIN);
  EXPECT_EQ(convert<int64_t>(NAN), 0);
  EXPECT_EQ(convert<int32_t>(-2.9F), -2);
}

TEST(DType, StridedCopyTransposesAndCasts) {
  const std::vector<uint8_t> from{1, 2, 3, 4, 5, 6};
  std::vector<float> to(6);
  copyStrided({2, 3}, DType::f32, to.data(), {1, 2}, DType::u8, from.data(), {3, 1});
  EXPECT_EQ(to, (std::vector<float>{1, 4, 2, 5, 3, 6}));
}

TEST(DType, StridedCopyMovesEachElementBetweenAnyLayouts) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    Dims shape;
    for (int axis = 0; axis < round % 5; ++axis)
      shape.push_back(std::array{1, 2, 3, 70}[random() % (axis < 2 ? 4 : 3)]);
    const auto layout = [&](int64_t gap) {
      Dims order = allAxes(shape.size());
      std::shuffle(order.begin(), order.end(), random);
      Dims strides = denseStrides(shape, order);
      for (int64_t& stride : strides) stride *= gap;
      return strides;
    };
    const Dims toStrides = layout(1 + (round % 2));
    const Dims fromStrides = layout(round % 3);
    std::vector<int32_t> from(2 * shape.count());
    std::iota(from.begin(), from.end(), 1);
    std::vector<double> to(from.size());
    std::vector<double> expected(from.size());
    Dims index = Dims::filled(shape.size(), 0);
    for (bool more = true; more; more = advance(index, shape))
      expected[dot(index, toStrides)] = from[dot(index, fromStrides)];
    copyStrided(shape, DType::f64, to.data(), toStrides, DType::i32, from.data(), fromStrides);
    ASSERT_EQ(to, expected) << round;
  }
}

TEST(Dims, RefusesWhatWouldOverflow) {
  EXPECT_TRUE(refuses([] { Dims{INT32_MAX, INT32_MAX, 4}.count(); }, {"2^56"}));
  EXPECT_TRUE(refuses([] { Dims::filled(9, 1); }, {"at most 8 axes"}));
  EXPECT_TRUE(refuses([] { broadcastShapes({2, 3}, {4}); }, {"[2, 3]", "[4]"}));
}

}  // namespace
}  // namespace trestle::test
