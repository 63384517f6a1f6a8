#include <numeric>
#include <set>

#include "data/view.h"
#include "model/runner.h"
#include "test/support/engines.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using Values = std::vector<float>;

Array counting(const Dims& shape) {
  Values values(shape.count());
  std::iota(values.begin(), values.end(), 1.0F);
  return {shape, values};
}

Values contents(const Samples& samples) {
  std::vector<int64_t> all(samples.size());
  std::iota(all.begin(), all.end(), 0);
  Array values(DType::f32, {samples.size()});
  samples.gather(all, 0, values.bytes().data());
  return values.toVector();
}

TEST(Split, IsDisjointCompleteAndInOrder) {
  for (int64_t size = 2; size < 40; ++size) {
    const std::shared_ptr<const Samples> all =
        samplesFromArrays({{"x", counting({size, 1})}}, {{"in", {1, 1, 1}}});
    for (int64_t heldOut = 1; heldOut < size; ++heldOut) {
      const Values kept = contents(*viewOf(all, {}, {heldOut, 3, false}));
      const Values held = contents(*viewOf(all, {}, {heldOut, 3, true}));
      ASSERT_EQ(held.size(), heldOut);
      Values both;
      std::ranges::merge(kept, held, std::back_inserter(both));
      ASSERT_EQ(both, contents(*all));
    }
    if (size > 30) {
      EXPECT_NE(contents(*viewOf(all, {}, {8, 3, true})), contents(*viewOf(all, {}, {8, 4, true})));
    }
  }
}

TEST(Scaling, IsMeasuredForEachChannelOrFeature) {
  const Array x = floats({2, 4}, {1e6, 5, 0, 2, 1e6 + 1, 5, 4, 6});
  const auto measured = [&](const Dims& shape) {
    return measureScaling(*samplesFromArrays({{"x", x}}, {{"in", shape}}), {0})[0];
  };
  EXPECT_EQ(measured({1, 1, 4}), (Scaling{{1e6 + 0.5, 5, 2, 4}, {0.5, 1, 2, 2}}));
  EXPECT_EQ(measured({2, 1, 2}).mean, (Values{500002.75, 3}));
  EXPECT_FLOAT_EQ(measured({2, 1, 2}).deviation[1], std::sqrt(5.0F));
}

/// What the layers get for 200 copies of the image 1, 2, ... of 2:3:4.
Values received(const std::string& engine, const Transform& transform, bool training, int64_t step) {
  const auto model = modelOf({"engine=" + engine}, {"input|input_shape=2:3:4"});
  Runner& runner = model->runner();
  runner.write(runner.network.step(), Array({}, std::vector{step}));
  Program program;
  program.outputs =
      receiveInputs(program, runner.network, {200, {{.shape = {2, 3, 4}, .transform = transform}}}, training);
  Plan plan(runner.runtime, program);
  Array batch(DType::f32, {200, 24});
  for (int i = 0; float& value : batch.values<float>()) value = static_cast<float>((i++ % 24) + 1);
  plan.feed(0, batch.bytes());
  plan.run();
  plan.fetch(0, batch.bytes());
  return batch.toVector();
}

/// The image, padded, cropped, perhaps mirrored, and scaled.
Values variant(int down, int right, bool mirrored) {
  Values values;
  for (int i = 0; i < 24; ++i) {
    const int channel = i / 12;
    const int y = (i / 4 % 3) + down;
    const int x = (mirrored ? 3 - (i % 4) : i % 4) + right;
    const int pixel = y >= 0 && y < 3 && x >= 0 && x < 4 ? (channel * 12) + (y * 4) + x + 1 : 0;
    values.push_back(static_cast<float>(pixel - (channel == 0 ? 1 : 3)) / (channel == 0 ? 2.0F : 4.0F));
  }
  return values;
}

std::set<Values> distinctImages(const Values& batch) {
  std::set<Values> images;
  for (auto image = batch.begin(); image != batch.end(); image += 24) images.emplace(image, image + 24);
  return images;
}

TRESTLE_ON_EVERY_ENGINE(Transforms);

TEST_P(Transforms, OnlyTrainingCropsAndFlips) {
  const Transform transform{{{1, 3}, {2, 4}}, 1, true, 5};
  std::set<Values> possible;
  for (int i = 0; i < 18; ++i) possible.insert(variant((i % 3) - 1, (i / 3 % 3) - 1, i >= 9));
  const Values batch = received(engine(), transform, true, 7);
  EXPECT_EQ(distinctImages(batch), possible);
  EXPECT_EQ(batch, received("reference", transform, true, 7));
  EXPECT_NE(batch, received("reference", transform, true, 8));
  EXPECT_EQ(distinctImages(received(engine(), transform, false, 7)), std::set{variant(0, 0, false)});
}

}  // namespace
}  // namespace trestle::test
