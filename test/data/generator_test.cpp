#include <cstring>
#include <numeric>

#include "data/loader.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using Values = std::vector<float>;

/// Sample i is {i} with the label {-i}. With a length of 0 it never ends.
Generator counting(int length) {
  return [length, i = 0](float** inputs, float** labels, bool* last) mutable {
    inputs[0][0] = static_cast<float>(i);
    labels[0][0] = static_cast<float>(-i);
    *last = ++i == length;
    if (*last) i = 0;
    return 0;
  };
}

Values range(int first, int end) {
  Values values(end - first);
  std::iota(values.begin(), values.end(), static_cast<float>(first));
  return values;
}

/// The inputs of a pass, which is left after `batches`.
Values pass(const Dataset& dataset, const LoaderOptions& options, int batches = INT32_MAX) {
  const auto samples = dataset.open({{"in", {1, 1, 1}}, {"out", {1, 1, 1}, Field::Role::values}}, 0);
  Loader loader(*samples, options);
  Values values;
  for (bool last = false; batches-- > 0 && !last;) {
    const Batch& batch = *loader.next();
    last = batch.last;
    EXPECT_TRUE(last ? loader.next() == nullptr : batch.size == options.batchSize);
    values.resize(values.size() + batch.size);
    std::memcpy(&values[values.size() - batch.size], batch.columns[0].data(), batch.columns[0].size());
  }
  return values;
}

TEST(Generator, GivesEverySampleInOrderEachEpoch) {
  for (const int length : {1, 8, 13, 70'000}) {
    const auto dataset = createDataset(counting(length));
    for (const int64_t batchSize : {1, 4, 100})
      EXPECT_EQ(pass(*dataset, {.batchSize = batchSize, .shuffle = true}), range(0, length));
  }
}

TEST(Generator, FindsItsPlaceAfterAStop) {
  const auto dataset = createDataset(counting(50));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4, .firstBatch = 2}, 3), range(8, 20));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4, .firstBatch = 5}), range(20, 50));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4}, 2), range(0, 8));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4}), range(0, 50));
  EXPECT_TRUE(refuses([&] { pass(*dataset, {.batchSize = 4, .firstBatch = 13}); }, {"52", "ends sooner"}));
}

TEST(Generator, MayHaveNoEnd) {
  const auto dataset = createDataset(counting(0));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4}, 2), range(0, 8));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4, .firstBatch = 2}, 1), range(8, 12));
  EXPECT_EQ(pass(*dataset, {.batchSize = 4}, 1), range(12, 16));

  const auto limited = createDataset(counting(0), {"samples=6"});
  EXPECT_EQ(pass(*limited, {.batchSize = 4}), range(0, 6));
  EXPECT_EQ(pass(*limited, {.batchSize = 4}), range(6, 12));
}

TEST(Generator, FailuresReachTheCaller) {
  const auto failing =
      createDataset([calls = 0](float**, float**, bool*) mutable { return calls++ < 5 ? 0 : -22; });
  EXPECT_TRUE(refuses<Error>([&] { pass(*failing, {}); }, {"returned -22", "sample 5"}));
  const auto throwing = createDataset([](float**, float**, bool*) -> int { throw InputError("no camera"); });
  EXPECT_TRUE(refuses([&] { pass(*throwing, {}); }, {"no camera"}));
  EXPECT_TRUE(refuses([] { createDataset(Generator()); }, {"no generator"}));
  EXPECT_TRUE(refuses([] { pass(*createDataset(counting(3), {"shuffle=true"}), {}); }, {"own order"}));
}

TEST(Generator, TrainsAsArraysDoAcrossAStop) {
  const auto modelOn = [](std::unique_ptr<Dataset> dataset) {
    auto model = modelOf({"loss=mse", "batch_size=4", "epochs=2"}, {"fully_connected|input_shape=1|unit=1"});
    model->setOptimizer(createOptimizer("adam"));
    dataset->setProperty({"shuffle=false"});
    model->setDataset(DatasetMode::train, std::move(dataset));
    return model;
  };
  Values labels = range(0, 18);
  for (float& label : labels) label = -label;
  const auto expected = modelOn(createDataset({floats({18, 1}, range(0, 18))}, {floats({18, 1}, labels)}));
  expected->train();

  const auto model = modelOn(createDataset(counting(18)));
  int steps = 0;
  EXPECT_EQ(model->train({}, {.stop = [&] { return ++steps == 7; }}).size(), 1);
  model->train({"continue_train=true"});
  EXPECT_EQ(allWeights(*model), allWeights(*expected));
}

}  // namespace
}  // namespace trestle::test
