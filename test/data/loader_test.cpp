#include "data/loader.h"

#include <atomic>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "data/hash.h"
#include "graph/share.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

using Order = std::vector<int64_t>;

/// Each sample starts with its index; `width` sets how many fit in a chunk.
class Numbered final : public Samples {
 public:
  explicit Numbered(int64_t size, int64_t width = 1, int64_t unreadable = -1)
      : Samples(size, {{DType::i64, {width}}, {DType::i64, {1}}}), unreadable_(unreadable) {}

  bool isSlow() const override { return slow; }

  mutable std::atomic<int64_t> reads = 0;
  bool slow = false;

 private:
  void copySample(int64_t index, size_t /*column*/, std::span<std::byte> out) const override {
    if (index == unreadable_) throw InputError("sample {} is unreadable", index);
    std::memcpy(out.data(), &index, sizeof index);
    ++reads;
  }

  int64_t unreadable_;
};

Order indicesIn(const Batch& batch, size_t column) {
  Order indices(batch.size);
  const size_t stride = batch.columns[column].size() / batch.size;
  for (int64_t i = 0; i < batch.size; ++i)
    std::memcpy(&indices[i], &batch.columns[column][i * stride], sizeof(int64_t));
  return indices;
}

Order epochOf(const Samples& samples, const LoaderOptions& options) {
  Order order;
  Loader loader(samples, options);
  while (const Batch* batch = loader.next()) {
    EXPECT_EQ(order.size() % options.batchSize, 0) << "only the last batch may be short";
    const Order indices = indicesIn(*batch, 0);
    EXPECT_EQ(indices, indicesIn(*batch, 1));
    order.insert(order.end(), indices.begin(), indices.end());
  }
  EXPECT_EQ(loader.next(), nullptr);
  return order;
}

TEST(Loader, TheRanksSharesMakeUpEachBatch) {
  std::mt19937 random(5);
  const auto upTo = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  for (int trial = 0; trial < 200; ++trial) {
    const Numbered samples(upTo(60), trial % 4 == 0 ? 40000 : 1);
    LoaderOptions options{.batchSize = upTo(20), .shuffle = trial % 2 == 0, .firstBatch = upTo(4) - 1};
    const Order expected = epochOf(samples, options);
    options.ranks = upTo(7);
    std::map<int, Order> batches;
    for (options.rank = 0; options.rank < options.ranks; ++options.rank) {
      Loader loader(samples, options);
      for (int number = 0; const Batch* batch = loader.next(); ++number) {
        const Share share{options.rank, options.ranks, batch->size};
        const Order own = indicesIn({share.held(), batch->last, batch->columns}, 0);
        ASSERT_EQ(batch->last, (number * options.batchSize) + batch->size == std::ssize(expected));
        if (share.count() == 0) {
          ASSERT_EQ(own, Order{batches[number][0]});
        } else {
          std::ranges::copy(own, std::back_inserter(batches[number]));
        }
      }
    }
    Order all;
    for (const auto& entry : batches) std::ranges::copy(entry.second, std::back_inserter(all));
    ASSERT_EQ(all, expected) << "trial " << trial;
  }
}

TEST(Loader, DeliversEverySampleOnceWhateverTheBatching) {
  std::mt19937 random(3);
  const auto upTo = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  for (int trial = 0; trial < 60; ++trial) {
    const Numbered samples(trial == 0 ? 0 : upTo(600), 1 + upTo(8000));
    LoaderOptions options{
        .batchSize = 1 + upTo(70), .seed = random(), .prefetch = upTo(20), .workers = upTo(4)};
    Order all(samples.size());
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(epochOf(samples, options), all);

    options.shuffle = true;
    const Order shuffled = epochOf(samples, options);
    EXPECT_TRUE(std::ranges::is_permutation(shuffled, all));
    EXPECT_EQ(epochOf(Numbered(samples.size()), {INT64_MAX, true, options.seed}), shuffled);
    options.firstBatch = upTo(12);
    const int64_t skipped = std::min(options.firstBatch * options.batchSize, samples.size());
    EXPECT_EQ(epochOf(samples, options), Order(shuffled.begin() + skipped, shuffled.end()));
  }
}

TEST(Loader, SlowSamplesGoRoundTheRingInBursts) {
  Numbered samples(3000, 8000);
  LoaderOptions options{.batchSize = 7, .shuffle = true};
  const Order expected = epochOf(samples, options);
  samples.slow = true;
  EXPECT_EQ(epochOf(samples, options), expected);
  options.sharesCores = true;
  EXPECT_EQ(epochOf(samples, options), expected);
}

TEST(Loader, TheOrderIsFixedBySeedAndEpoch) {
  EXPECT_EQ(randomBits(0, 0), 0xe220a8397b1dcdafU);  // SplitMix64's first output.
  const Numbered samples(10);
  // Pinned, because a run resumed by a later release must see the same order.
  const Order order = epochOf(samples, {4, true, 7, 2});
  EXPECT_EQ(order, (Order{0, 9, 8, 4, 2, 3, 6, 1, 5, 7}));
  EXPECT_NE(order, epochOf(samples, {4, true, 7, 3}));
  EXPECT_NE(order, epochOf(samples, {4, true, 8, 2}));
}

TEST(Loader, EveryOrderIsEquallyLikely) {
  std::map<Order, double> counts;
  const Numbered samples(4);
  for (int64_t epoch = 0; epoch < 1200; ++epoch) ++counts[epochOf(samples, {4, true, 0, epoch})];
  ASSERT_EQ(counts.size(), 24);
  double chiSquared = 0;
  for (const auto& [order, count] : counts) chiSquared += (count - 50) * (count - 50) / 50;
  EXPECT_LT(chiSquared, 49.7);  // The 99.9th percentile for 23 degrees of freedom.
}

TEST(Loader, RethrowsAfterTheBatchesBeforeTheFault) {
  const Numbered samples(10, 200'000, 5);
  Loader loader(samples, {.workers = 3});
  for (int64_t i = 0; i < 5; ++i) EXPECT_EQ(indicesIn(*loader.next(), 0), Order{i});
  EXPECT_TRUE(refuses([&] { loader.next(); }, {"sample 5"}));
  EXPECT_TRUE(refuses([&] { loader.next(); }, {"sample 5"}));
  EXPECT_TRUE(refuses([&] { return Loader(samples, {.batchSize = 0}); }, {"batch size"}));
}

TEST(Loader, StopsInTheMiddleOfAnEndlessEpoch) {
  const Numbered samples(int64_t{1} << 40, 1000);
  EXPECT_EQ(Loader(samples, {.batchSize = 8, .shuffle = true}).next()->size, 8);
  EXPECT_LT(samples.reads, 1000);
}

}  // namespace
}  // namespace trestle::test
