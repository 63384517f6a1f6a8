// Plain loops, which the compiler vectorises for each of Highway's targets.
#include "contexts/cpu/keys.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/keys.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

void keepLeast(uint64_t* entries, int64_t count, int64_t kept) {
  uint64_t least[mostKept];
  uint64_t floor = 0;
  for (int64_t found = 0; found < kept; floor = least[found++] + 1) {
    // Those below the floor wrap round to the top.
    uint64_t above = UINT64_MAX;
    for (int64_t i = 0; i < count; ++i) above = std::min(above, entries[i] - floor);
    least[found] = floor + above;
  }
  std::copy_n(least, kept, entries);
}

template <class Raw>
struct Passes {
  static HWY_INLINE Raw leastOf(const Keys<Raw> keys, const Raw* x, int64_t count) {
    Raw least = ~Raw{0};
    for (int64_t i = 0; i < count; ++i) least = std::min(least, keys.keyOf(x[i]));
    return least;
  }

  static uint64_t least(const KeyFormat& format, const void* x, int64_t count) {
    return leastOf(Keys<Raw>(format), static_cast<const Raw*>(x), count);
  }

  static void enter(const KeyFormat& format, const void* x, int64_t count, uint64_t* entries) {
    const Keys<Raw> keys(format);
    for (int64_t i = 0; i < count; ++i)
      entries[i] = (uint64_t{keys.keyOf(static_cast<const Raw*>(x)[i])} << 32U) | i;
  }

  static void rank(const KeyFormat& format, const void* x, int64_t rows, int64_t length, uint32_t* ranks) {
    const Keys<Raw> keys(format);
    const auto count = static_cast<int>(length);
    Raw all[(rankedRows * mostRanked) + rankBlock];
    for (int64_t i = 0; i < rows * length; ++i) all[i] = keys.keyOf(static_cast<const Raw*>(x)[i]);
    std::fill_n(all + (rows * length), rankBlock, 0);
    for (const Raw* key = all; rows-- > 0; key += length, ranks += length) {
      for (int first = 0; first < count; first += rankBlock) {
        uint32_t before[rankBlock] = {};
        for (int other = 0; other < count; ++other) {
          const Raw theirs = key[other];
#pragma GCC unroll 1
          for (int i = 0; i < rankBlock; ++i) {
            const Raw own = key[first + i];
            before[i] += other < first + i ? uint32_t{theirs <= own} : uint32_t{theirs < own};
          }
        }
        std::copy_n(before, rankBlock, ranks + first);
      }
    }
  }

  /// Finds the stretch that has the least key, and then looks through that again.
  static HWY_INLINE int64_t firstLeast(const Keys<Raw> keys, const Raw* x, int64_t length) {
    constexpr int64_t stretch = 1024;
    std::pair<Raw, int64_t> best{~Raw{0}, 0};
    for (int64_t at = 0; at < length; at += stretch)
      best = std::min(best, {leastOf(keys, x + at, std::min(stretch, length - at)), at});
    const auto [least, start] = best;
    const int64_t count = std::min(stretch, length - start);
    constexpr hn::ScalableTag<Raw> tag;
    constexpr int64_t span = hn::MaxLanes(tag);
    Raw key[stretch + span];
    for (int64_t i = 0; i < count; ++i) key[i] = keys.keyOf(x[start + i]);
    hn::StoreU(hn::Zero(tag), tag, key + count);
    for (int64_t at = 0;; at += span) {
      const int64_t lane = hn::FindFirstTrue(tag, hn::Eq(hn::LoadU(tag, key + at), hn::Set(tag, least)));
      if (lane >= 0) return start + at + lane;
    }
  }

  static void firstLeastOfRows(const KeyFormat& format, const void* values, int64_t rows, int64_t length,
                               int64_t* places) {
    const Keys<Raw> keys(format);
    const auto* x = static_cast<const Raw*>(values);
    constexpr int64_t shortRow = 32;
    if (length > shortRow) {
      for (int64_t row = 0; row < rows; ++row) places[row] = firstLeast(keys, x + (row * length), length);
      return;
    }
    // Too short for vectors, so the keys of many rows are made at once.
    constexpr int64_t batch = 32;
    Raw key[batch * shortRow];
    for (; rows > 0; rows -= batch, x += batch * length) {
      const int64_t count = std::min(rows, batch) * length;
      for (int64_t i = 0; i < count; ++i) key[i] = keys.keyOf(x[i]);
      for (const Raw* row = key; row < key + count; row += length) {
        Raw least = row[0];
        int64_t place = 0;
        for (int64_t i = 1; i < length; ++i) {
          place = row[i] < least ? i : place;
          least = std::min(least, row[i]);
        }
        *places++ = place;
      }
    }
  }

  static void firstLeastOfColumns(const KeyFormat& format, const void* values, int64_t length,
                                  int64_t columns, int64_t pitch, int64_t* places) {
    const Keys<Raw> keys(format);
    Raw least[mostColumns];
    uint32_t place[mostColumns];
    std::fill_n(least, columns, ~Raw{0});
    std::fill_n(place, columns, 0);
    const auto* x = static_cast<const Raw*>(values);
    for (int64_t row = 0; row < length; ++row, x += pitch) {
      for (int64_t i = 0; i < columns; ++i) {
        const Raw key = keys.keyOf(x[i]);
        place[i] = key < least[i] ? static_cast<uint32_t>(row) : place[i];
        least[i] = std::min(least[i], key);
      }
    }
    std::copy_n(place, columns, places);
  }

  static constexpr KeyPasses all{least, enter, rank, keepLeast, firstLeastOfRows, firstLeastOfColumns};
};

const KeyPasses* passesFor(int64_t bytes) {
  static constexpr std::array all{Passes<uint8_t>::all, Passes<uint16_t>::all, Passes<uint32_t>::all,
                                  Passes<uint64_t>::all};
  return &all[std::countr_zero<uint64_t>(bytes)];
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(passesFor);
const KeyPasses& keyPasses(const KeyFormat& format) { return *HWY_DYNAMIC_DISPATCH(passesFor)(format.bytes); }

}  // namespace trestle::cpu
#endif
