#include "language/choice.h"

#include <bit>

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scan.h"
#include "graph/ops/shape.h"
#include "graph/ops/sort.h"
#include "graph/random.h"

namespace trestle {
namespace {

/// The first three are f32, and the others i64. `share` is top-p, and `most` top-k.
enum Setting : uint8_t { penalty, temperature, share, most, seed };

Tensor penalized(const Tensor& scores, const Tensor& penalty, const Tensor& history) {
  const auto vocabulary = static_cast<double>(scores.size(1));
  const Tensor places =
      map([&](Scalar id) { return select(id < 0, -1, indexAlong(-2) * vocabulary + id); }, history);
  const Tensor counts =
      scatterAdd(full({DType::f32, {places.count()}}, 1), reshape(places, {-1}), 0, scores.count());
  return map(
      [](Scalar score, Scalar count, Scalar penalty) {
        return select(count, select(score < 0, score * penalty, score / penalty), score);
      },
      scores, reshape(counts, scores.shape()), penalty);
}

/// The lowest score that each row keeps, given its best in order.
Tensor lowestKept(const Tensor& best, const Tensors& settings) {
  const auto isAmongTopK = [](Scalar k) { return equal(k, 0) | (indexAlong(-1) < k); };
  const auto weigh = [&](Scalar score, Scalar first, Scalar temperature, Scalar k) {
    return select(isAmongTopK(k), select(score < first, exp((score - first) / temperature), 1), 0);
  };
  const Tensor weights = map(weigh, best, slice(best, 1, 0, 1), settings[temperature], settings[most]);
  const Tensor sums = cumsum(weights, 1);
  const auto keep = [&](Scalar score, Scalar weight, Scalar sum, Scalar total, Scalar p, Scalar k) {
    const Scalar withinP = select(p < 1, select(sum - weight <= p * total, score, HUGE_VAL), score);
    return select(select(p < 1, 1, k), select(isAmongTopK(k), withinP, HUGE_VAL), -HUGE_VAL);
  };
  return min(map(keep, best, weights, sums, slice(sums, 1, best.size(1) - 1, best.size(1)), settings[share],
                 settings[most]),
             {1});
}

/// With Gumbel noise added, each score is the largest as often as its softmax says. Unlike a search of
/// running sums, that seldom gives another token when the scores are rounded differently.
Tensor withNoise(const Tensor& scores, const Tensors& settings, const Tensor& places) {
  const Tensor keys = map(
      [](Scalar seed, Scalar place) {
        const RandomKey key = foldIn(foldIn(randomKey(0, "sampling"), seed), place);
        return key.low.to(DType::i64) | (key.high.to(DType::i64) << 32);
      },
      settings[seed], places);
  const auto half = [&](double shift) {
    return mapAs({DType::i64, keys.shape()}, [&](Scalar key) { return key >> shift; }, keys);
  };
  const auto add = [](Scalar score, Scalar temperature, Scalar low, Scalar high) {
    return score -
           temperature * log(-log(randomUniform({low.to(DType::u32), high.to(DType::u32)}, indexAlong(-1))));
  };
  return mapAs(scores.type(), add, scores, settings[temperature], keys, half(32));
}

}  // namespace

void Sampling::check() const {
  constexpr double limit = 1e6;
  if (!(temperature >= 0) || temperature > limit)
    throw InputError("the temperature is {}; it must be from 0 to {}", temperature, limit);
  if (!(repetitionPenalty >= 1 / limit) || repetitionPenalty > limit)
    throw InputError("the repetition penalty is {}; it must be from {} to {}, and 1 is none",
                     repetitionPenalty, 1 / limit, limit);
  if (!(topP > 0) || topP > 1) throw InputError("top-p is {}; it must be above 0 and at most 1", topP);
  if (topK < 0) throw InputError("top-k is {}; it cannot be negative, and 0 keeps all tokens", topK);
}

Choice::Choice(std::span<const Sampling> rows, int64_t vocabulary) {
  for (const Sampling& row : rows) {
    penalizes = penalizes || row.repetitionPenalty != 1;
    if (row.temperature == 0) continue;
    draws = true;
    if (row.topK == 0 && row.topP == 1) continue;
    const uint64_t count = row.topK > 0 ? std::max<int64_t>(row.topK, 64) : vocabulary;
    sorted = std::max<int64_t>(sorted, std::min<uint64_t>(std::bit_ceil(count), vocabulary));
  }
}

std::vector<Array> Choice::settings(std::span<const Sampling> rows, int64_t count) {
  std::vector<Array> arrays(most, Array(DType::f32, {count, 1}));
  arrays.resize(seed + 1, Array(DType::i64, {count, 1}));
  for (int64_t i = 0; i < count; ++i) {
    const Sampling row = i < std::ssize(rows) ? rows[i] : Sampling{};
    arrays[penalty].values<float>()[i] = static_cast<float>(row.repetitionPenalty);
    arrays[temperature].values<float>()[i] = static_cast<float>(row.temperature);
    arrays[share].values<float>()[i] = static_cast<float>(row.topP);
    arrays[most].values<int64_t>()[i] = row.topK;
    arrays[seed].values<int64_t>()[i] = row.seed;
  }
  return arrays;
}

Tensor Choice::choose(const Tensor& scores, const Tensors& settings, const Tensor& places,
                      const Tensor& history) const {
  Tensor ranks = penalizes ? penalized(scores, settings[penalty], history) : scores;
  if (sorted > 0) {
    ranks = map([](Scalar score, Scalar lowest) { return select(score < lowest, -HUGE_VAL, score); }, ranks,
                lowestKept(topK(ranks, sorted).values, settings));
  }
  const Tensor best = argmax(draws ? withNoise(ranks, settings, places) : ranks);
  return mapAs(
      best.type(), [](Scalar id, Scalar score) { return select(abs(score) < HUGE_VAL, id, -1); }, best,
      takeAlong(scores, best, 1));
}

}  // namespace trestle
