#include "data/dataset.h"

#include <numeric>

#include "formats/npy.h"
#include "test/formats/arrays.h"
#include "test/support/expect.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

using Encoding = Column::Encoding;
using Role = Field::Role;
using Values = std::vector<float>;

Field input(const Dims& shape) { return {"in", shape, Role::input}; }
Field label(const Dims& shape, Role role) { return {"out", shape, role}; }

/// 0, 1, 2, ...
Array counting(const Dims& shape, DType dtype = DType::f32) {
  Values values(shape.count());
  std::iota(values.begin(), values.end(), 0);
  return Array(shape, values).to(dtype);
}

Values gathered(const Samples& samples, const std::vector<int64_t>& indices, size_t column) {
  const Column& type = samples.columns().at(column);
  Array array(type.dtype, {std::ssize(indices), type.shape.count()});
  samples.gather(indices, column, array.bytes().data());
  return array.toVector();
}

std::unique_ptr<Samples> withLabels(const Array& labels, const Field& field) {
  return createDataset({counting({labels.shape()[0], 1})}, {labels})->open({input({1, 1, 1}), field}, 0);
}

std::unique_ptr<Samples> toPredict(const Array& array, const Dims& shape) {
  return samplesFromArrays({{"x.npy", array}}, {input(shape)});
}

TEST(Arrays, AcceptsEquivalentShapes) {
  for (const auto& [given, wanted] : std::vector<std::pair<Dims, Dims>>{{{2, 1, 2, 3}, {1, 2, 3}},
                                                                        {{2, 2, 3}, {1, 2, 3}},
                                                                        {{2, 2, 3, 1}, {1, 2, 3}},
                                                                        {{2, 6}, {3, 1, 2}},
                                                                        {{2, 2, 3}, {1, 1, 6}}}) {
    const auto samples = toPredict(counting(given, DType::f64), wanted);
    EXPECT_EQ(samples->columns()[0], (Column{DType::f32, wanted, Encoding::plain}));
    EXPECT_EQ(gathered(*samples, {1}, 0), (Values{6, 7, 8, 9, 10, 11})) << toString(given);
  }
  EXPECT_TRUE(refuses([] { toPredict(counting({2, 3, 2}), {1, 2, 3}); }, {"x.npy", "3:2", "1:2:3", "[in]"}));
}

TEST(Arrays, TransposesChannelsLastImages) {
  const auto samples = toPredict(counting({2, 2, 2, 3}, DType::u8), {3, 2, 2});
  EXPECT_EQ(samples->columns()[0], (Column{DType::u8, {3, 2, 2}, Encoding::pixels}));
  EXPECT_EQ(gathered(*samples, {1}, 0), (Values{12, 15, 18, 21, 13, 16, 19, 22, 14, 17, 20, 23}));
}

TEST(Arrays, OnlyPredictionTakesOneBareSampleOrNone) {
  EXPECT_EQ(toPredict(counting({2, 3}), {1, 2, 3})->size(), 1);
  EXPECT_EQ(toPredict(counting({6}), {1, 1, 6})->size(), 1);
  EXPECT_EQ(toPredict(counting({6}), {1, 1, 1})->size(), 6);
  EXPECT_EQ(toPredict(counting({}), {1, 1, 1})->size(), 1);
  EXPECT_EQ(toPredict(counting({0, 6}), {1, 1, 6})->size(), 0);
  EXPECT_TRUE(refuses([] { toPredict(counting({2, 3}), {1, 1, 6}); }, {"[2, 3]", "1:1:6"}));
  EXPECT_TRUE(refuses([] { samplesFromArrays({}, {input({1, 1, 6})}); }, {"0 given", "needs 1"}));
  EXPECT_TRUE(
      refuses([] { createDataset({counting({6})}, {})->open({input({1, 1, 6})}, 0); }, {"[6]", "1:1:6"}));
  EXPECT_TRUE(
      refuses([] { createDataset({counting({0, 6})}, {})->open({input({1, 1, 6})}, 0); }, {"no samples"}));
}

TEST(Arrays, TellsClassIdsFromValues) {
  for (const DType dtype : {DType::u8, DType::i64, DType::f32}) {
    const auto samples = withLabels(counting({3}, dtype), label({1, 1, 3}, Role::classes));
    EXPECT_EQ(samples->columns()[1], (Column{DType::i32, {1, 1, 1}, Encoding::classIds}));
    EXPECT_EQ(gathered(*samples, {2, 0}, 1), (Values{2, 0}));
  }
  const auto encoding = [](const Array& labels, const Dims& shape, Role role) {
    return withLabels(labels, label(shape, role))->columns()[1].encoding;
  };
  EXPECT_EQ(encoding(counting({2, 2}, DType::i32), {1, 2, 4}, Role::classes), Encoding::classIds);
  EXPECT_EQ(encoding(counting({3}, DType::u8), {1, 1, 3}, Role::values), Encoding::classIds);
  EXPECT_EQ(encoding(counting({1, 2}, DType::u8), {1, 1, 2}, Role::classes), Encoding::plain);
  EXPECT_EQ(encoding(counting({2}, DType::u8), {1, 1, 1}, Role::binary), Encoding::plain);
  EXPECT_EQ(encoding(counting({9}, DType::u8), {1, 1, 1}, Role::values), Encoding::plain);
  EXPECT_EQ(encoding(counting({2, 3, 3}, DType::u8), {1, 3, 3}, Role::binary), Encoding::pixels);
  EXPECT_EQ(encoding(Array(DType::u8, {2, 3, 3}), {1, 3, 3}, Role::binary), Encoding::plain);
}

TEST(Arrays, RefusesLabelsThatDoNotFit) {
  const Field classes = label({1, 1, 3}, Role::classes);
  const auto open = [](const Array& labels, const Field& field) {
    return [=] { withLabels(labels, field); };
  };
  EXPECT_TRUE(refuses(open(counting({4}), classes), {"sample 3", "class 3", "0 to 2"}));
  EXPECT_TRUE(refuses(open(Array({2}, Values{0, 1.5F}), classes), {"sample 1", "1.5"}));
  EXPECT_TRUE(refuses(open(Array({1}, std::vector<int64_t>{int64_t{1} << 32}), classes), {"4294967296"}));
  EXPECT_TRUE(refuses(open(counting({2, 4}), classes), {"[2, 4]", "1:1:3", "[out]"}));
  EXPECT_TRUE(refuses(open(counting({2}), label({1, 1, 3}, Role::values)), {"[2]", "1:1:3"}));
  EXPECT_TRUE(
      refuses(open(Array({2}, Values{1, -1}), label({1, 1, 1}, Role::binary)), {"sample 1", "-1", "0 to 1"}));
  EXPECT_TRUE(
      refuses([&] { createDataset({counting({2})}, {counting({3})})->open({input({1, 1, 1}), classes}, 0); },
              {"2 samples", "has 3"}));
}

TEST(Dataset, ReadsNpyFilesBesideTheModel) {
  const TempDir folder;
  for (const char* name : {"a.npy", "b.npy", "x,y.npy"}) writeNpy(folder.path() / name, counting({3}));
  const auto open = [&](const std::vector<std::string>& settings) {
    const Origin origin{"m.ini:1", folder.path()};
    return datasetTypes()
        .create(Section{"train_set", parseSettings(settings, origin), origin}, "npy")
        ->open({input({1, 1, 1}), input({1, 1, 1}), label({1, 1, 3}, Role::classes)}, 0);
  };
  EXPECT_EQ(gathered(*open({"path = a.npy, b.npy", "labels = x,y.npy"}), {1, 2}, 2), (Values{1, 2}));
  EXPECT_TRUE(refuses([&] { open({"path=a.npy"}); }, {"m.ini:1", "1 given", "needs 2"}));
  EXPECT_TRUE(refuses([&] { open({"path=a.npy,b.npy"}); }, {"m.ini:1", "[train_set]", "'labels'"}));
  EXPECT_TRUE(refuses([&] { open({"path=a.npy,c.npy"}); }, {"m.ini:1", "c.npy", "No such file"}));
}

TEST(Dataset, ReadsIdxFiles) {
  using namespace std::string_literals;
  const TempDir folder;
  const std::string images = folder.write("x", "\0\0\x08\3\0\0\0\2\0\0\0\1\0\0\0\2\1\2\3\xff"s).string();
  const auto samples = createDataset("idx", {"path=" + images})->open({input({1, 1, 2})}, 0);
  EXPECT_EQ(samples->columns()[0].encoding, Encoding::pixels);
  EXPECT_EQ(gathered(*samples, {1}, 0), (Values{3, 255}));
  EXPECT_TRUE(refuses([&] { gathered(*samples, {2}, 0); }, {"no sample 2"}));
}

TEST(Dataset, ReadsRawRecordsPastFourGibibytes) {
  const TempDir folder;
  const std::filesystem::path path = folder.write("raw", bytesOf<float>({1, 2, 3, 4, 5, 6}));
  const auto open = [&] {
    return createDataset("file", {"path=" + path.string()})
        ->open({input({1, 1, 2}), label({1, 1, 1}, Role::values)}, 0);
  };
  EXPECT_EQ(gathered(*open(), {1, 0}, 0), (Values{4, 5, 1, 2}));
  resize_file(path, 20);
  EXPECT_TRUE(refuses(open, {"20 bytes", "12 bytes", "1:1:2", "1:1:1"}));
  resize_file(path, 0);
  EXPECT_TRUE(refuses(open, {"empty"}));

  constexpr int64_t records = 400'000'000;
  resize_file(path, records * 12);  // A hole, which takes no disk space.
  std::ofstream(path, std::ios::app | std::ios::binary) << bytesOf<float>({7, 8, 9});
  EXPECT_EQ(open()->size(), records + 1);
  EXPECT_EQ(gathered(*open(), {records}, 1), Values{9});
}

TEST(Dataset, RandomSamplesFollowTheSeed) {
  const std::vector fields{input({1, 50, 100}), label({1, 500, 7}, Role::classes),
                           label({1, 1, 500}, Role::binary)};
  const auto dataset = createDataset("random", {"samples=1000000000000"});
  const auto samples = dataset->open(fields, 1);
  const Values values = gathered(*samples, {999'999'999'999}, 0);
  EXPECT_EQ(values, gathered(*dataset->open(fields, 1), {999'999'999'999}, 0));
  EXPECT_NE(values, gathered(*dataset->open(fields, 2), {999'999'999'999}, 0));
  EXPECT_NE(values, gathered(*samples, {0}, 0));
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 5000, 0.5, 0.02);
  EXPECT_EQ(std::ranges::min(gathered(*samples, {3}, 1)), 0);
  EXPECT_EQ(std::ranges::max(gathered(*samples, {3}, 1)), 6);
  const Values bits = gathered(*samples, {3}, 2);
  EXPECT_EQ(std::ranges::count(bits, 0) + std::ranges::count(bits, 1), 500);
  EXPECT_NEAR(std::ranges::count(bits, 1), 250, 50);
}

}  // namespace
}  // namespace trestle::test
