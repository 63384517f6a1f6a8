// Sorting, argmax and argmin, all on keys.
#include <hwy/contrib/sort/vqsort.h>

#include "contexts/cpu/keys.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {
namespace {

/// Highway's vqsort, on entries that are a key above a place: no two are equal, so the sort is stable.
template <class Raw>
class SortKernel final : public Kernel {
 public:
  SortKernel(const Sorting& sorting, int threads)
      : sorting_(sorting),
        room_(std::min(sorting.length, std::max<int64_t>(4 * sorting.count, 128))),
        sorters_(workersFor(static_cast<int>(std::min<int64_t>(threads, sorting.rows)),
                            static_cast<double>(sorting.rows * (sorting.length + (16 * room_))))),
        entries_(workspaceBytes, room_, std::ssize(sorters_)) {}

  void run(const Launch& launch) override {
    const auto workers = static_cast<int>(sorters_.size());
    parallel(workers, [&](int worker) {
      const Range rows = Range{0, sorting_.rows}.share(worker, workers);
      Entry* const entries = entries_.in(launch.workspace, worker);
      const bool isShort = sorting_.length <= mostRanked;
      for (int64_t row = rows.first; row < rows.last; row += isShort ? rankedRows : 1) {
        const Raw* const x = static_cast<const Raw*>(launch.inputs[0]) + (row * sorting_.length);
        Raw* const values = static_cast<Raw*>(launch.outputs[0]) + (row * sorting_.count);
        int64_t* const indices = static_cast<int64_t*>(launch.outputs[1]) + (row * sorting_.count);
        if (isShort) {
          sortShort(rows.piece(row, rankedRows).size(), x, values, indices);
        } else {
          select(x, entries, sorters_[worker]);
          write(x, entries, values, indices);
        }
      }
    });
  }

 private:
  static constexpr bool isWide = sizeof(Raw) == 8;
  using Entry = std::conditional_t<isWide, hwy::uint128_t, uint64_t>;

  static Entry entryOf(uint64_t key, uint64_t place) {
    if constexpr (isWide) {
      return {place, key};
    } else {
      return (key << 32U) | place;
    }
  }
  static std::pair<Raw, int64_t> keyAndPlaceOf(Entry entry) {
    if constexpr (isWide) {
      return {entry.hi, entry.lo};
    } else {
      return {entry >> 32U, entry & UINT32_MAX};
    }
  }

  /// Starting vqsort would take longer than this does.
  void sortShort(int64_t rows, const Raw* x, Raw* values, int64_t* indices) const {
    const int64_t length = sorting_.length;
    const int64_t count = sorting_.count;
    uint32_t all[(rankedRows * mostRanked) + rankBlock];
    passes_.rank(sorting_, x, rows, length, all);
    for (const uint32_t* ranks = all; rows-- > 0; ranks += length, x += length) {
      uint8_t order[mostRanked];
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; ++i) order[ranks[i]] = i;
      for (int64_t i = 0; i < count; ++i) *values++ = x[*indices++ = order[i]];
    }
  }

  /// Leaves the row's first entries in order. Whenever the room is full it keeps only the best, and from then
  /// on admits only what beats the last of those.
  void select(const Raw* x, Entry* entries, const hwy::Sorter& sorter) const {
    const Keys<Raw> keys(sorting_);
    const int64_t room = room_;
    if constexpr (isWide) {
      for (int64_t place = 0; place < room; ++place) entries[place] = entryOf(keys.keyOf(x[place]), place);
    } else {
      passes_.enter(sorting_, x, room, entries);
    }
    const auto order = [&](int64_t held) {
      if constexpr (!isWide) {
        if (sorting_.count <= mostKept) return passes_.keepLeast(entries, held, sorting_.count);
      }
      sorter(entries, held, hwy::SortAscending());
    };
    order(room);
    constexpr int64_t block = 64;
    for (int64_t place = room; place < sorting_.length;) {
      const Raw bar = keyAndPlaceOf(entries[sorting_.count - 1]).first;
      int64_t held = sorting_.count;
      for (; place < sorting_.length && held + block <= room; place += block) {
        const int64_t end = std::min(place + block, sorting_.length);
        if (passes_.least(sorting_, x + place, end - place) >= bar) continue;
        for (int64_t i = place; i < end; ++i) {
          entries[held] = entryOf(keys.keyOf(x[i]), i);
          held += keys.keyOf(x[i]) < bar ? 1 : 0;
        }
      }
      order(held);
    }
  }

  void write(const Raw* x, const Entry* entries, Raw* values, int64_t* indices) const {
    const Keys<Raw> keys(sorting_);
    for (int64_t i = 0, count = sorting_.count; i < count; ++i) {
      const auto [key, place] = keyAndPlaceOf(entries[i]);
      values[i] = keys.valueOf(key, x + place);
      indices[i] = place;
    }
  }

  Sorting sorting_;
  const KeyPasses& passes_ = keyPasses(sorting_);
  /// For entries, in each worker.
  int64_t room_;
  std::vector<hwy::Sorter> sorters_;
  Scratch<Entry> entries_;
};

/// On a gapless tensor seen as [outer, length, inner]. The workers share the results if there are enough, and
/// otherwise the length.
class ExtremeKernel final : public Kernel {
 public:
  ExtremeKernel(const Call& call, int threads)
      : format_(call.inputs[0].dtype, call.attrs.integer("largest") != 0),
        results_(call.outputs[0].shape.count()),
        length_(call.inputs[0].shape.count() / results_),
        inner_(length_ == 1 ? 1 : call.inputs[0].strides[call.attrs.integer("axis")]),
        workers_(workersFor(threads, static_cast<double>(results_ * length_) / 2)),
        partials_(workspaceBytes, splits_ ? results_ : 0, workers_) {
    format_.ones = format_.flip;  // Which makes a NaN's key the least either way.
  }

  void run(const Launch& launch) override {
    const auto* x = static_cast<const std::byte*>(launch.inputs[0]);
    auto* places = static_cast<int64_t*>(launch.outputs[0]);
    parallel(workers_, [&](int worker) {
      if (splits_) {
        search(x, {0, results_}, stretchOf(worker), partials_.in(launch.workspace, worker));
      } else {
        search(x, Range{0, results_}.share(worker, workers_), {0, length_}, places);
      }
    });
    for (int64_t result = 0; splits_ && result < results_; ++result) {
      std::pair best{UINT64_MAX, length_};
      for (int worker = 0; worker < workers_; ++worker) {
        const int64_t place = stretchOf(worker).first + partials_.in(launch.workspace, worker)[result];
        best = std::min(best, {passes_.least(format_, x + offsetOf(result, place), 1), place});
      }
      places[result] = best.second;
    }
  }

 private:
  Range stretchOf(int worker) const { return Range{0, length_}.share(worker, workers_); }
  int64_t offsetOf(int64_t result, int64_t place) const {
    return ((((result / inner_ * length_) + place) * inner_) + (result % inner_)) * format_.bytes;
  }

  /// The places are counted from the start of the stretch.
  void search(const std::byte* x, Range results, Range stretch, int64_t* places) const {
    for (int64_t at = results.first, count = 0; at < results.last; at += count) {
      const std::byte* const first = x + offsetOf(at, stretch.first);
      if (inner_ == 1) {
        count = stretch.size() == length_ ? results.size() : 1;
        passes_.firstLeastOfRows(format_, first, count, stretch.size(), places + at);
      } else {
        count = std::min({mostColumns, results.last - at, inner_ - (at % inner_)});
        passes_.firstLeastOfColumns(format_, first, stretch.size(), count, inner_, places + at);
      }
    }
  }

  KeyFormat format_;
  const KeyPasses& passes_ = keyPasses(format_);
  int64_t results_;
  int64_t length_;
  int64_t inner_;
  int workers_;
  bool splits_ = workers_ > 1 && results_ / inner_ < workers_&& length_ > 8L * workers_;
  Scratch<int64_t> partials_;
};

bool claimExtreme(Call& call) {
  const Operand& x = call.inputs[0];
  followFirstInput(call);
  return !isEncoded(x.dtype) && x.shape[call.attrs.integer("axis")] <= int64_t{UINT32_MAX};
}

}  // namespace

KernelRule sortRule() {
  return {Sorting::claim, [](const Call& call, Stream& stream) {
            return visit(call.inputs[0].dtype, [&]<class T>(T) -> std::unique_ptr<Kernel> {
              return std::make_unique<SortKernel<hwy::UnsignedFromSize<sizeof(T)>>>(Sorting(call),
                                                                                    threadsOf(stream));
            });
          }};
}

KernelRule argExtremeRule() {
  return {claimExtreme, [](const Call& call, Stream& stream) {
            return std::make_unique<ExtremeKernel>(call, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
