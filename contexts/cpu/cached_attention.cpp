// Attention over a cache, a block of keys at a time. Blocks start at fixed places and are merged in order, so
// a query gets the same result in a prompt's chunk as by itself, and with any number of threads.
#include "graph/ops/cached_attention.h"

#include <cfloat>

#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/cached_attention.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

#ifndef TRESTLE_CPU_CACHED_ATTENTION_STEPS
#define TRESTLE_CPU_CACHED_ATTENTION_STEPS
namespace trestle::cpu {

constexpr int64_t blockKeys = 64;

/// The keys or the values of a block, and those of the next, which are fetched meanwhile.
struct BlockRows {
  const void* const* rows;
  const void* const* next;
  /// Rounded up to whole vectors.
  int64_t count;
  int64_t width;
};

/// What some keys give a query is a *part*: the weighted sum of their values, in `width` floats of whole
/// vectors, and then these.
enum PartField : uint8_t { largestScore, totalWeight };

/// For one dtype.
struct AttentionSteps {
  /// Both pad with zeros to whole vectors.
  void (*widen)(float* to, const void* from, int64_t width, float scale);
  void (*packValues)(float* to, const BlockRows& values);
  /// To [width, blockKeys].
  void (*packKeys)(float* to, const BlockRows& keys);
  /// Turns scores into weights that are 0 outside `seen`, and sets a part's fields.
  void (*exponentiate)(float* row, int64_t count, Range seen, float* fields);
  void (*merge)(float* whole, const float* part, int64_t width);
  void (*finish)(void* to, const float* whole, int64_t width);
};

}  // namespace trestle::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;

using HWY_NAMESPACE::load;
using HWY_NAMESPACE::store;

HWY_INLINE Vector load(const hwy::float16_t* from, int64_t count) {
  if (count >= lanes) return hn::PromoteTo(floats, hn::LoadU(halves, from));
  hwy::float16_t part[lanes] = {};
  std::copy_n(from, count, part);
  return hn::PromoteTo(floats, hn::LoadU(halves, part));
}

HWY_INLINE void store(Vector value, hwy::float16_t* to, int64_t count) {
  hwy::float16_t part[lanes];
  hn::StoreU(hn::DemoteTo(halves, value), halves, count >= lanes ? to : part);
  if (count < lanes) std::copy_n(part, count, to);
}

template <class T>
void widen(float* to, const void* from, int64_t width, float scale) {
  for (int64_t i = 0; i < width; i += lanes)
    store(hn::Mul(load(static_cast<const T*>(from) + i, width - i), splat(scale)), to + i);
}

template <class T>
HWY_INLINE Vector read(const BlockRows& block, int64_t row, int64_t column, int64_t count) {
  __builtin_prefetch(static_cast<const T*>(block.next[row]) + column);
  return load(static_cast<const T*>(block.rows[row]) + column, count);
}

template <class T>
void packValues(float* to, const BlockRows& given) {
  const BlockRows values = given;
  for (int64_t row = 0; row < values.count; ++row) {
    for (int64_t i = 0; i < values.width; i += lanes, to += lanes)
      store(read<T>(values, row, i, values.width - i), to);
  }
}

template <class T>
HWY_INLINE void packSquare(float* to, const BlockRows& keys, int64_t first, int64_t column, int64_t count) {
  Vector square[lanes];
  TRESTLE_UNROLL
  for (int64_t j = 0; j < lanes; ++j) square[j] = read<T>(keys, first + j, column, count);
  transpose(square);
  TRESTLE_UNROLL
  for (int64_t i = 0; i < lanes; ++i) store(square[i], to + ((column + i) * blockKeys) + first);
}

template <class T>
void packKeys(float* to, const BlockRows& given) {
  const BlockRows keys = given;
  for (int64_t first = 0; first < keys.count; first += lanes) {
    int64_t column = 0;
    for (; column + lanes <= keys.width; column += lanes) packSquare<T>(to, keys, first, column, lanes);
    if (column < keys.width) packSquare<T>(to, keys, first, column, keys.width - column);
  }
}

HWY_FLATTEN void exponentiate(float* row, int64_t count, Range seen, float* fields) {
  for (int64_t j = 0; (seen.first > 0 || seen.last < count) && j < count; j += lanes) {
    const Vector places = hn::Iota(floats, static_cast<float>(j));
    const auto isSeen = hn::And(hn::Ge(places, splat(static_cast<float>(seen.first))),
                                hn::Lt(places, splat(static_cast<float>(seen.last))));
    store(hn::IfThenElse(isSeen, load(row + j), splat(-INFINITY)), row + j);
  }
  // Finite, so that a part in which no key is seen is zeros, and merging it changes nothing.
  Vector largest = splat(-FLT_MAX);
  for (int64_t j = 0; j < count; j += lanes) largest = hn::Max(largest, load(row + j));
  largest = hn::MaxOfLanes(floats, largest);
  Vector total = splat(0);
  for (int64_t j = 0; j < count; j += lanes) {
    const Vector weights = math::exp(hn::Sub(load(row + j), largest));
    store(weights, row + j);
    total = hn::Add(total, weights);
  }
  fields[largestScore] = hn::GetLane(largest);
  fields[totalWeight] = hn::GetLane(hn::SumOfLanes(floats, total));
}

HWY_FLATTEN void merge(float* whole, const float* part, int64_t width) {
  const bool rises = part[width + largestScore] > whole[width + largestScore];
  const float* const higher = rises ? part : whole;
  const float* const lower = rises ? whole : part;
  const Vector factor = math::exp(splat(lower[width + largestScore] - higher[width + largestScore]));
  for (int64_t i = 0; i < width; i += lanes)
    store(hn::MulAdd(load(lower + i), factor, load(higher + i)), whole + i);
  whole[width + totalWeight] =
      (lower[width + totalWeight] * hn::GetLane(factor)) + higher[width + totalWeight];
  whole[width + largestScore] = higher[width + largestScore];
}

template <class T>
void finish(void* to, const float* whole, int64_t width) {
  const Vector total = splat(whole[roundUp(width, lanes) + totalWeight]);
  for (int64_t i = 0; i < width; i += lanes)
    store(hn::Div(load(whole + i), total), static_cast<T*>(to) + i, width - i);
}

template <class T>
constexpr AttentionSteps steps{widen<T>, packValues<T>, packKeys<T>, exponentiate, merge, finish<T>};

const AttentionSteps* stepsFor(DType dtype) {
  return dtype == DType::f32 ? &steps<float> : &steps<hwy::float16_t>;
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(stepsFor);

enum Input : uint8_t { query, key, value, cachedKeys, cachedValues, pages, lengths };

/// The most queries that share the packing of a block.
constexpr int64_t mostRows = 4 * rowGrain;

std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> all(count);
  for (int64_t i = 0; i < count; ++i) all[i] = i * step;
  return all;
}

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
        threads_(threads),
        steps_(*HWY_DYNAMIC_DISPATCH(stepsFor)(call.outputs[0].dtype)),
        mostBlocks_(divideUp(window_ + shape_[2], blockKeys) + 1),
        zeros_(std::max(keyPitch_, valuePitch_)),
        counting_(multiples(std::max(keyPitch_, blockKeys), 1)),
        queryRows_(multiples(tileRows_, keyPitch_)),
        scoreRows_(multiples(tileRows_, blockKeys)),
        partRows_(multiples(tileRows_, partPitch_)),
        queries_(workspaceBytes, tileRows_ * keyPitch_, threads),
        packed_(workspaceBytes, blockKeys * std::max(keyPitch_, valuePitch_), threads),
        scores_(workspaceBytes, tileRows_ * blockKeys, threads),
        wholes_(workspaceBytes, tileRows_ * partPitch_, threads),
        parts_(workspaceBytes, tileRows_ * partPitch_, splitsKeys_ ? tiles_ * mostBlocks_ : threads) {}

  void run(const Launch& launch) override {
    int64_t blocks = 0;
    for (int64_t number = 0; number < tiles_; ++number) blocks += tileOf(launch, number).blocks.size();
    const int workers = workersFor(
        threads_, static_cast<double>(blocks * (tileRows_ + 8) * blockKeys * (keyPitch_ + valuePitch_)) / 24);
    if (splitsKeys_ && workers > 1) {
      runSplit(launch, blocks, workers);
      return;
    }
    // To and fro, since later queries take more time.
    parallel(workers, [&](int worker) {
      for (int64_t round = 0; round * workers < tiles_; ++round) {
        const int64_t number = (round * workers) + (round % 2 == 0 ? worker : workers - 1 - worker);
        if (number >= tiles_) break;
        const Tile tile = tileOf(launch, number);
        float* const parts = parts_.in(launch.workspace, worker);
        attend(
            launch, worker, tile, tile.blocks, [&](int64_t) { return parts; },
            [&](int64_t block) { merge(launch, worker, tile, block, parts); });
      }
    });
  }

 private:
  /// Queries that share their keys. A group's rows are its heads for one query, then for the next.
  struct Tile {
    int64_t sample;
    int64_t group;
    Range rows;
    /// How many keys are in the cache.
    int64_t length;
    /// Those that any of its rows sees.
    Range places;
    Range blocks;
  };

  /// A key that nobody sees is zeros, with a bias of minus infinity.
  struct Listing {
    std::array<const void*, blockKeys> keys;
    std::array<const void*, blockKeys> values;
    std::array<float, blockKeys> biases;
    int64_t count;
  };

  std::byte* at(void* tensor, const Operand& operand, int64_t first, int64_t second = 0,
                int64_t third = 0) const {
    const Dims& strides = operand.strides;
    const int64_t bytes = operand.dtype == DType::i64 ? 8 : elementBytes_;
    return static_cast<std::byte*>(tensor) +
           (((first * strides[0]) + (second * strides[1]) + (third * strides[2])) * bytes);
  }
  int64_t integer(const Launch& launch, Input input, int64_t first, int64_t second = 0) const {
    return *reinterpret_cast<const int64_t*>(at(launch.inputs[input], call_.inputs[input], first, second));
  }
  /// In the query or in the result.
  std::byte* rowOf(void* tensor, const Operand& operand, const Tile& tile, int64_t row) const {
    return at(tensor, operand, tile.sample, (tile.group * heads_) + (row % heads_), row / heads_);
  }
  Range seenBy(const Tile& tile, int64_t row) const {
    const int64_t end = tile.length + (row / heads_) + 1;
    return {std::max<int64_t>(end - window_, 0), end};
  }

  Tile tileOf(const Launch& launch, int64_t number) const {
    Tile tile{number / groupTiles_ / groups_, number / groupTiles_ % groups_,
              Range{0, groupRows_}.piece(number % groupTiles_ * tileRows_, tileRows_)};
    tile.length = std::clamp<int64_t>(integer(launch, lengths, tile.sample), 0, capacity_);
    tile.places = {seenBy(tile, tile.rows.first).first, seenBy(tile, tile.rows.last - 1).last};
    tile.blocks = {tile.places.first / blockKeys, divideUp(tile.places.last, blockKeys)};
    return tile;
  }

  void list(const Launch& launch, const Tile& tile, int64_t block, Listing& listing) const {
    const int64_t start = block * blockKeys;
    const int64_t last = std::min(start + blockKeys, tile.places.last);
    listing.count = roundUp(last - start, kernel_.lanes);
    listing.keys.fill(zeros_.data());
    listing.values.fill(zeros_.data());
    listing.biases.fill(-INFINITY);
    for (int64_t place = std::max(start, tile.places.first); place < last;) {
      const bool isCached = place < tile.length;
      const Range run{place, isCached ? std::min({roundUp(place + 1, pageRows_), tile.length, last}) : last};
      place = run.last;
      const int64_t page =
          isCached ? integer(launch, pages, tile.sample, run.first / pageRows_) : tile.sample;
      if (isCached && (page < 0 || page >= call_.inputs[cachedKeys].shape[0])) continue;
      const auto listRows = [&](Input input, const void** to) {
        const Operand& operand = call_.inputs[input];
        const std::byte* row = at(launch.inputs[input], operand, page, tile.group,
                                  isCached ? run.first % pageRows_ : run.first - tile.length);
        const int64_t pitch = operand.strides[2] * elementBytes_;
        for (int64_t i = run.first - start; i < run.last - start; ++i, row += pitch) to[i] = row;
      };
      listRows(isCached ? cachedKeys : key, listing.keys.data());
      listRows(isCached ? cachedValues : value, listing.values.data());
      std::fill_n(listing.biases.begin() + (run.first - start), run.size(), 0);
    }
  }

  void multiply(Block block, int64_t columns) const {
    for (int64_t j = 0; j < columns; j += kernel_.panelWidth) {
      block.columns = std::min(kernel_.panelWidth, columns - j);
      kernel_.multiply(block);
      block.b += block.columns;
      block.c += block.columns;
      block.finish = block.finish.at(block.columns, 0);
    }
  }

  /// Writes each block's parts to `partsOf(block)`, and then calls `done(block)`.
  void attend(const Launch& launch, int worker, const Tile& tile, Range blocks, const auto& partsOf,
              const auto& done) const {
    float* const queries = queries_.in(launch.workspace, worker);
    float* const packed = packed_.in(launch.workspace, worker);
    float* const scores = scores_.in(launch.workspace, worker);
    const int64_t rows = tile.rows.size();
    for (int64_t r = 0; r < rows; ++r) {
      steps_.widen(queries + queryRows_[r],
                   rowOf(launch.inputs[query], call_.inputs[query], tile, tile.rows.first + r), shape_[3],
                   scale_);
    }
    std::array<Range, mostRows> seen;
    for (int64_t r = 0; r < rows; ++r) seen[r] = seenBy(tile, tile.rows.first + r);
    std::array<Listing, 2> listings;
    list(launch, tile, blocks.first, listings[blocks.first % 2]);
    for (int64_t block = blocks.first; block < blocks.last; ++block) {
      const bool isLast = block + 1 == blocks.last;
      const Listing& own = listings[block % 2];
      Listing& next = listings[(block + (isLast ? 0 : 1)) % 2];
      if (!isLast) list(launch, tile, block + 1, next);
      float* const parts = partsOf(block);
      steps_.packKeys(packed, {own.keys.data(), next.keys.data(), own.count, shape_[3]});
      multiply({queries,
                queryRows_.data(),
                counting_.data(),
                packed,
                scores,
                scoreRows_.data(),
                rows,
                shape_[3],
                0,
                false,
                {own.biases.data()},
                nullptr,
                blockKeys},
               own.count);
      const int64_t start = block * blockKeys;
      for (int64_t r = 0; r < rows; ++r) {
        steps_.exponentiate(scores + scoreRows_[r], own.count, {seen[r].first - start, seen[r].last - start},
                            parts + partRows_[r] + valuePitch_);
      }
      steps_.packValues(packed, {own.values.data(), next.values.data(), own.count, valueWidth_});
      multiply({scores,
                scoreRows_.data(),
                counting_.data(),
                packed,
                parts,
                partRows_.data(),
                rows,
                own.count,
                0,
                false,
                {},
                nullptr,
                valuePitch_},
               valuePitch_);
      done(block);
    }
  }

  /// Takes a tile's blocks in order, and writes the results after the last.
  void merge(const Launch& launch, int worker, const Tile& tile, int64_t block, const float* parts) const {
    float* const wholes = wholes_.in(launch.workspace, worker);
    const int64_t rows = tile.rows.size();
    if (block == tile.blocks.first) {
      std::copy_n(parts, rows * partPitch_, wholes);
    } else {
      for (int64_t r = 0; r < rows; ++r)
        steps_.merge(wholes + partRows_[r], parts + partRows_[r], valuePitch_);
    }
    for (int64_t r = 0; block + 1 == tile.blocks.last && r < rows; ++r) {
      steps_.finish(rowOf(launch.outputs[0], call_.outputs[0], tile, tile.rows.first + r),
                    wholes + partRows_[r], valueWidth_);
    }
  }

  /// With few tiles, the workers share all their blocks evenly, and the parts are merged afterwards.
  void runSplit(const Launch& launch, int64_t blocks, int workers) const {
    const auto eachTile = [&](const auto& action) {
      for (int64_t number = 0, before = 0; number < tiles_; ++number) {
        const Tile tile = tileOf(launch, number);
        // What turns the number of one of its blocks into that among all.
        action(tile, before - tile.blocks.first);
        before += tile.blocks.size();
      }
    };
    parallel(workers, [&](int worker) {
      const Range share = Range{0, blocks}.share(worker, workers);
      eachTile([&](const Tile& tile, int64_t shift) {
        const Range own{std::max(tile.blocks.first, share.first - shift),
                        std::min(tile.blocks.last, share.last - shift)};
        if (own.size() <= 0) return;
        attend(
            launch, worker, tile, own,
            [&](int64_t block) { return parts_.in(launch.workspace, block + shift); }, [](int64_t) {});
      });
    });
    eachTile([&](const Tile& tile, int64_t shift) {
      for (int64_t block = tile.blocks.first; block < tile.blocks.last; ++block)
        merge(launch, 0, tile, block, parts_.in(launch.workspace, block + shift));
    });
  }

  const Microkernel& kernel_ = microkernel();
  Call call_;
  /// The query's.
  Dims shape_;
  int64_t groups_;
  int64_t pageRows_;
  int64_t capacity_;
  int64_t window_;
  float scale_;
  int threads_;
  const AttentionSteps& steps_;

  int64_t elementBytes_ = byteSize(call_.outputs[0].dtype, 1);
  int64_t heads_ = shape_[1] / groups_;
  int64_t groupRows_ = heads_ * shape_[2];
  int64_t tileRows_ = evenLength(groupRows_, mostRows);
  int64_t groupTiles_ = divideUp(groupRows_, tileRows_);
  int64_t tiles_ = shape_[0] * groups_ * groupTiles_;
  int64_t valueWidth_ = call_.inputs[value].shape[3];
  int64_t keyPitch_ = roundUp(shape_[3], kernel_.lanes);
  int64_t valuePitch_ = roundUp(valueWidth_, kernel_.lanes);
  int64_t partPitch_ = valuePitch_ + lineFloats;
  bool splitsKeys_ = threads_ > 1 && tiles_ / 4 < threads_&& groupRows_ <= rowGrain;
  /// That a tile sees.
  int64_t mostBlocks_;

  std::vector<float> zeros_;
  /// Tables of offsets for the microkernel.
  std::vector<int64_t> counting_;
  std::vector<int64_t> queryRows_;
  std::vector<int64_t> scoreRows_;
  std::vector<int64_t> partRows_;
  Scratch<float> queries_;
  Scratch<float> packed_;
  Scratch<float> scores_;
  Scratch<float> wholes_;
  Scratch<float> parts_;
};

bool claim(Call& call) {
  const DType dtype = call.outputs[0].dtype;
  if (dtype != DType::f32 && dtype != DType::f16) return false;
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
