// Sorting with Highway's vqsort. An entry is a key above a place, so no two are equal and the sort is stable.
#include <hwy/contrib/sort/vqsort.h>

#include "contexts/common/ordering.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {
namespace {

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
      for (int64_t row = rows.first; row < rows.last; ++row) {
        const Raw* const x = static_cast<const Raw*>(launch.inputs[0]) + (row * sorting_.length);
        select(x, entries, sorters_[worker]);
        write(x, entries, static_cast<Raw*>(launch.outputs[0]) + (row * sorting_.count),
              static_cast<int64_t*>(launch.outputs[1]) + (row * sorting_.count));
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

  std::array<Raw, 4> masks() const {
    return {Raw(sorting_.ones), Raw(sorting_.sign), Raw(sorting_.infinity), Raw(sorting_.flip)};
  }

  /// Leaves the row's first entries in order. Whenever the room is full it keeps only the best, and from then
  /// on admits only what beats the last of those.
  void select(const Raw* x, Entry* entries, const hwy::Sorter& sorter) const {
    const auto keyOf = [masks = masks()](Raw raw) -> Raw {
      const auto [ones, sign, infinity, flip] = masks;
      return TRESTLE_SORT_KEY;
    };
    for (int64_t place = 0; place < room_; ++place) entries[place] = entryOf(keyOf(x[place]), place);
    sorter(entries, room_, hwy::SortAscending());
    constexpr int64_t block = 32;
    for (int64_t place = room_; place < sorting_.length;) {
      const Raw bar = keyAndPlaceOf(entries[sorting_.count - 1]).first;
      int64_t held = sorting_.count;
      while (place < sorting_.length && held + block <= room_) {
        const Range places = Range{0, sorting_.length}.piece(place, block);
        place = places.last;
        Raw admitted = 0;
        for (int64_t i = places.first; i < places.last; ++i) admitted += keyOf(x[i]) < bar ? 1 : 0;
        for (int64_t i = places.first; admitted > 0 && i < places.last; ++i) {
          entries[held] = entryOf(keyOf(x[i]), i);
          held += keyOf(x[i]) < bar ? 1 : 0;
        }
      }
      sorter(entries, held, hwy::SortAscending());
    }
  }

  void write(const Raw* x, const Entry* entries, Raw* values, int64_t* indices) const {
    const auto [ones, sign, infinity, flip] = masks();
    for (int64_t i = 0; i < sorting_.count; ++i) {
      const auto [key, place] = keyAndPlaceOf(entries[i]);
      const Raw* const source = x + place;
      values[i] = TRESTLE_SORT_VALUE;
      indices[i] = place;
    }
  }

  Sorting sorting_;
  /// For entries, in each worker.
  int64_t room_;
  std::vector<hwy::Sorter> sorters_;
  Scratch<Entry> entries_;
};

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
  return {[](Call& call) { return extremeInOnePass(call).has_value(); },
          [](const Call& call, Stream& stream) {
            return loopRule().create(extremeInOnePass(call).value(), stream);
          }};
}

}  // namespace trestle::cpu
