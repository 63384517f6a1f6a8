// Attention over a cache, a block of keys at a time. Blocks start at fixed places and are merged in order, so
// a query gets the same result in a prompt's chunk as by itself, and with any number of threads.
#include "graph/ops/cached_attention.h"

#include <cmath>

#include "contexts/cpu/attention_steps.h"
#include "contexts/cpu/rules.h"

namespace trestle::cpu {
namespace {

enum Input : uint8_t { query, key, value, cachedKeys, cachedValues, pages, lengths };

/// The most queries that share the packing of a block.
constexpr int64_t mostRows = 4 * rowGrain;
/// Up to here, packing would take longer than multiplying.
constexpr int64_t mostUnpacked = int64_t{2} * fewRows;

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
        steps_(attentionSteps(call.outputs[0].dtype)),
        mostBlocks_(divideUp(window_ + shape_[2], blockKeys) + 1),
        zeros_(std::max(keyPitch_, valuePitch_)),
        counting_(multiples(std::max(keyPitch_, blockKeys), 1)),
        queryRows_(multiples(tileRows_, keyPitch_)),
        scoreRows_(multiples(tileRows_, blockKeys)),
        partRows_(multiples(tileRows_, partPitch_)),
        queries_(workspaceBytes, roundUp(tileRows_, fewRows) * keyPitch_, threads),
        packed_(workspaceBytes, blockKeys * std::max(keyPitch_, valuePitch_), threads),
        scores_(workspaceBytes, roundUp(tileRows_, fewRows) * blockKeys, threads),
        wholes_(workspaceBytes, tileRows_ * partPitch_, threads),
        parts_(workspaceBytes, roundUp(tileRows_, fewRows) * partPitch_,
               splitsKeys_ ? tiles_ * mostBlocks_ : threads) {}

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
    const auto hide = [&](Range places) {
      for (int64_t i = places.first - start; i < places.last - start; ++i) {
        listing.keys[i] = listing.values[i] = zeros_.data();
        listing.biases[i] = -INFINITY;
      }
    };
    listing.biases.fill(0);
    hide({start, tile.places.first});
    hide({last, start + blockKeys});
    for (int64_t place = std::max(start, tile.places.first); place < last;) {
      const bool isCached = place < tile.length;
      const Range run{place, isCached ? std::min({roundUp(place + 1, pageRows_), tile.length, last}) : last};
      place = run.last;
      const int64_t page =
          isCached ? integer(launch, pages, tile.sample, run.first / pageRows_) : tile.sample;
      if (isCached && (page < 0 || page >= call_.inputs[cachedKeys].shape[0])) {
        hide(run);
        continue;
      }
      const auto listRows = [&](Input input, const void** to) {
        const Operand& operand = call_.inputs[input];
        const std::byte* row = at(launch.inputs[input], operand, page, tile.group,
                                  isCached ? run.first % pageRows_ : run.first - tile.length);
        const int64_t pitch = operand.strides[2] * elementBytes_;
        for (int64_t i = run.first - start; i < run.last - start; ++i, row += pitch) to[i] = row;
      };
      listRows(isCached ? cachedKeys : key, listing.keys.data());
      listRows(isCached ? cachedValues : value, listing.values.data());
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

  void score(float* scores, const float* queries, int64_t rows, const BlockRows& keys, const float* biases,
             float* packed) const {
    if (rows <= mostUnpacked) {
      for (int64_t r = 0; r < rows; r += fewRows)
        steps_.scoreFew(scores + scoreRows_[r], queries + queryRows_[r], keys, biases);
      return;
    }
    steps_.packKeys(packed, keys);
    multiply({queries,
              queryRows_.data(),
              counting_.data(),
              packed,
              scores,
              scoreRows_.data(),
              rows,
              keys.width,
              0,
              false,
              {biases},
              nullptr,
              blockKeys},
             keys.count);
  }

  void weigh(float* parts, const float* weights, int64_t rows, const BlockRows& values, float* packed) const {
    if (rows <= mostUnpacked) {
      for (int64_t r = 0; r < rows; r += fewRows)
        steps_.weighFew(parts + partRows_[r], partPitch_, weights + scoreRows_[r], values);
      return;
    }
    steps_.packValues(packed, values);
    multiply({weights,
              scoreRows_.data(),
              counting_.data(),
              packed,
              parts,
              partRows_.data(),
              rows,
              values.count,
              0,
              false,
              {},
              nullptr,
              valuePitch_},
             valuePitch_);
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
    std::fill(queries + (rows * keyPitch_), queries + (roundUp(rows, fewRows) * keyPitch_), 0);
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
      score(scores, queries, rows, {own.keys.data(), next.keys.data(), own.count, shape_[3]},
            own.biases.data(), packed);
      const int64_t start = block * blockKeys;
      for (int64_t r = 0; r < rows; ++r) {
        steps_.exponentiate(scores + scoreRows_[r], own.count, {seen[r].first - start, seen[r].last - start},
                            parts + partRows_[r] + valuePitch_);
      }
      weigh(parts, scores, rows, {own.values.data(), next.values.data(), own.count, valueWidth_}, packed);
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
