// Attention over a cache, which is read where it lies: once for every few queries that share their keys.
#include "graph/ops/cached_attention.h"

#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/cached_attention.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

#ifndef TRESTLE_CPU_CACHED_ATTENTION_TILE
#define TRESTLE_CPU_CACHED_ATTENTION_TILE
namespace trestle::cpu {

/// A few queries, and the keys that any of them sees.
struct QueryTile {
  static constexpr int most = 4;

  int rows = 0;
  std::array<const float*, most> queries;
  std::array<float*, most> results;
  /// Among the keys below.
  std::array<Range, most> seen;
  int64_t count = 0;
  const float** keys;
  const float** values;
  int64_t keyWidth;
  int64_t valueWidth;
  float scale;
  /// [most, count].
  float* weights;
};

}  // namespace trestle::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// Turns products into weights that are 0 outside `seen`, and returns their sum.
HWY_FLATTEN float exponentiate(float* row, int64_t count, Range seen, float scale) {
  std::fill(row, row + seen.first, 0);
  std::fill(row + seen.last, row + count, 0);
  const auto scores = [&](int64_t j) HWY_ATTR {
    const Vector x = hn::Mul(load(row + j, seen.last - j), splat(scale));
    return hn::IfThenElse(hn::FirstN(floats, std::min(seen.last - j, lanes)), x, splat(-INFINITY));
  };
  Vector largest = splat(-INFINITY);
  for (int64_t j = seen.first; j < seen.last; j += lanes) largest = hn::Max(largest, scores(j));
  largest = hn::MaxOfLanes(floats, largest);
  Vector total = splat(0);
  for (int64_t j = seen.first; j < seen.last; j += lanes) {
    const Vector weights = math::exp(hn::Sub(scores(j), largest));
    store(weights, row + j, seen.last - j);
    total = hn::Add(total, weights);
  }
  return hn::GetLane(hn::SumOfLanes(floats, total));
}

template <int rows>
HWY_INLINE void findProducts(const QueryTile& tile) {
  const int64_t width = tile.keyWidth;
  const std::array queries = tile.queries;
  for (int64_t j = 0; j < tile.count; ++j) {
    Vector sums[rows];
    TRESTLE_UNROLL
    for (int r = 0; r < rows; ++r) sums[r] = splat(0);
    for (int64_t i = 0; i < width; i += lanes) {
      const Vector key = load(tile.keys[j] + i, width - i);
      TRESTLE_UNROLL
      for (int r = 0; r < rows; ++r) sums[r] = hn::MulAdd(key, load(queries[r] + i, width - i), sums[r]);
    }
    TRESTLE_UNROLL
    for (int r = 0; r < rows; ++r)
      tile.weights[(r * tile.count) + j] = hn::GetLane(hn::SumOfLanes(floats, sums[r]));
  }
}

/// The results' columns from `first` on: that many whole vectors, or with one vector what is left.
template <int rows, int vectors>
HWY_INLINE void addValues(const QueryTile& tile, int64_t first, const float* totals) {
  const int64_t left = vectors == 1 ? tile.valueWidth - first : lanes;
  Vector sums[rows * vectors];
  TRESTLE_UNROLL
  for (int k = 0; k < rows * vectors; ++k) sums[k] = splat(0);
  for (int64_t j = 0; j < tile.count; ++j) {
    TRESTLE_UNROLL
    for (int k = 0; k < rows * vectors; ++k) {
      sums[k] = hn::MulAdd(splat(tile.weights[(k / vectors * tile.count) + j]),
                           load(tile.values[j] + first + (k % vectors * lanes), left), sums[k]);
    }
  }
  TRESTLE_UNROLL
  for (int k = 0; k < rows * vectors; ++k) {
    store(hn::Div(sums[k], splat(totals[k / vectors])),
          tile.results[k / vectors] + first + (k % vectors * lanes), left);
  }
}

template <int rows = QueryTile::most>
void attendRows(const QueryTile& tile) {
  if constexpr (rows > 1) {
    if (tile.rows < rows) return attendRows<rows - 1>(tile);
  }
  findProducts<rows>(tile);
  float totals[rows];
  for (int r = 0; r < rows; ++r)
    totals[r] = exponentiate(tile.weights + (r * tile.count), tile.count, tile.seen[r], tile.scale);
  constexpr int vectors = HWY_TARGET == HWY_AVX3 || rows <= 2 ? 4 : 2;
  int64_t first = 0;
  for (; first + (vectors * lanes) <= tile.valueWidth; first += vectors * lanes)
    addValues<rows, vectors>(tile, first, totals);
  for (; first < tile.valueWidth; first += lanes) addValues<rows, 1>(tile, first, totals);
}

void attend(const QueryTile& tile) { attendRows(tile); }

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(attend);

enum Input : uint8_t { query, key, value, cachedKeys, cachedValues, pages, lengths };

class CachedAttentionKernel final : public Kernel {
 public:
  CachedAttentionKernel(const Call& call, int threads)
      : call_(call),
        shape_(call.inputs[query].shape),
        groups_(call.inputs[key].shape[1]),
        pageRows_(call.inputs[cachedKeys].shape[2]),
        capacity_(call.inputs[pages].shape[1] * pageRows_),
        window_(std::min(call.attrs.integer("window") > 0 ? call.attrs.integer("window") : INT64_MAX,
                         capacity_ + shape_[2])),
        scale_(static_cast<float>(call.attrs.real("scale"))),
        threads_(threads) {
    const int64_t longest = window_ + QueryTile::most;
    rows_ = {workspaceBytes, 2 * longest, threads};
    weights_ = {workspaceBytes, QueryTile::most * longest, threads};
    longest_ = longest;
  }

  void run(const Launch& launch) override {
    double keys = 0;
    for (int64_t sample = 0; sample < shape_[0]; ++sample)
      keys += static_cast<double>(std::min(lengthOf(launch, sample) + shape_[2], window_));
    const int workers = workersFor(threads_, keys * static_cast<double>(shape_.slice(1, 4).count()) / 2);
    const int64_t rows = shape_[1] / groups_ * shape_[2];
    const int64_t tiles = divideUp(rows, QueryTile::most);
    // In turns, since later queries and longer sequences take more time.
    parallel(workers, [&](int worker) {
      for (int64_t unit = worker; unit < shape_[0] * groups_ * tiles; unit += workers) {
        runTile(launch, worker, unit / tiles / groups_, unit / tiles % groups_,
                Range{0, rows}.piece(unit % tiles * QueryTile::most, QueryTile::most));
      }
    });
  }

 private:
  template <class T>
  static T* at(void* tensor, const Operand& operand, int64_t first, int64_t second = 0, int64_t third = 0) {
    const Dims& strides = operand.strides;
    return static_cast<T*>(tensor) + (first * strides[0]) + (second * strides[1]) + (third * strides[2]);
  }
  const float* row(const Launch& launch, Input input, int64_t first, int64_t second, int64_t third) const {
    return at<float>(launch.inputs[input], call_.inputs[input], first, second, third);
  }
  int64_t lengthOf(const Launch& launch, int64_t sample) const {
    return std::clamp<int64_t>(*at<int64_t>(launch.inputs[lengths], call_.inputs[lengths], sample), 0,
                               capacity_);
  }

  /// A group's rows are its heads for one query, then for the next.
  void runTile(const Launch& launch, int worker, int64_t sample, int64_t group, Range rows) const {
    const int64_t heads = shape_[1] / groups_;
    const int64_t length = lengthOf(launch, sample);
    const float** const list = rows_.in(launch.workspace, worker);
    QueryTile tile{.rows = static_cast<int>(rows.size()),
                   .keys = list,
                   .values = list + longest_,
                   .keyWidth = shape_[3],
                   .valueWidth = call_.inputs[value].shape[3],
                   .scale = scale_,
                   .weights = weights_.in(launch.workspace, worker)};
    const auto seenBy = [&](int64_t number) {
      const int64_t end = length + (number / heads) + 1;
      return Range{std::max<int64_t>(end - window_, 0), end};
    };
    const int64_t last = seenBy(rows.last - 1).last;
    for (int64_t place = seenBy(rows.first).first; place < last;) {
      const bool isCached = place < length;
      const Range run{place, isCached ? std::min(roundUp(place + 1, pageRows_), length) : last};
      place = run.last;
      const int64_t block =
          isCached ? *at<int64_t>(launch.inputs[pages], call_.inputs[pages], sample, run.first / pageRows_)
                   : sample;
      if (isCached && (block < 0 || block >= call_.inputs[cachedKeys].shape[0])) continue;
      const int64_t start = isCached ? run.first % pageRows_ : run.first - length;
      for (int64_t i = 0; i < run.size(); ++i) {
        tile.keys[tile.count + i] = row(launch, isCached ? cachedKeys : key, block, group, start + i);
        tile.values[tile.count + i] = row(launch, isCached ? cachedValues : value, block, group, start + i);
      }
      for (int r = 0; r < tile.rows; ++r) {
        const Range seen = seenBy(rows.first + r);
        tile.seen[r].first += std::clamp(seen.first, run.first, run.last) - run.first;
        tile.seen[r].last += std::clamp(seen.last, run.first, run.last) - run.first;
      }
      tile.count += run.size();
    }
    for (int r = 0; r < tile.rows; ++r) {
      const int64_t head = (group * heads) + ((rows.first + r) % heads);
      tile.queries[r] = row(launch, query, sample, head, (rows.first + r) / heads);
      tile.results[r] =
          at<float>(launch.outputs[0], call_.outputs[0], sample, head, (rows.first + r) / heads);
    }
    HWY_DYNAMIC_DISPATCH(attend)(tile);
  }

  Call call_;
  /// The query's.
  Dims shape_;
  int64_t groups_;
  int64_t pageRows_;
  int64_t capacity_;
  int64_t window_;
  float scale_;
  int threads_;
  /// The most keys that a tile sees.
  int64_t longest_;
  Scratch<const float*> rows_;
  Scratch<float> weights_;
};

bool claim(Call& call) {
  if (call.outputs[0].dtype != DType::f32) return false;
  for (const Input number : {query, key, value, cachedKeys, cachedValues}) {
    Operand& input = call.inputs[number];
    if (input.strides[-1] != 1 && input.shape[-1] > 1) input.require(allAxes(4));
  }
  call.outputs[0].require({0, 2, 1, 3});
  return true;
}

}  // namespace

KernelRule cachedAttentionRule() {
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<CachedAttentionKernel>(call, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
#endif
