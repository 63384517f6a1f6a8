// Vector passes over the sort keys of elements that lie side by side.
#pragma once

#include "contexts/common/ordering.h"

namespace trestle::cpu {

/// The limits of `rank`, `keepLeast` and `firstLeastOfColumns`.
constexpr int64_t mostRanked = 64;
constexpr int64_t rankedRows = 16;
constexpr int rankBlock = 16;
constexpr int64_t mostKept = 16;
constexpr int64_t mostColumns = 1024;

/// For one size of element.
struct KeyPasses {
  uint64_t (*least)(const KeyFormat& format, const void* x, int64_t count);
  /// Each element's key above its place, for elements of up to 32 bits.
  void (*enter)(const KeyFormat& format, const void* x, int64_t count, uint64_t* entries);
  /// Where each element of x[rows, length] goes in a stable sort of its row. It may write a block too many.
  void (*rank)(const KeyFormat& format, const void* x, int64_t rows, int64_t length, uint32_t* ranks);
  /// Puts the least `kept` of `count` different numbers first, in order, and drops the rest.
  void (*keepLeast)(uint64_t* entries, int64_t count, int64_t kept);
  /// Where each row of x[rows, length] first has its least key.
  void (*firstLeastOfRows)(const KeyFormat& format, const void* x, int64_t rows, int64_t length,
                           int64_t* places);
  /// The same for each column of x[length, columns], whose rows are `pitch` elements apart.
  void (*firstLeastOfColumns)(const KeyFormat& format, const void* x, int64_t length, int64_t columns,
                              int64_t pitch, int64_t* places);
};

/// The best that this processor runs.
const KeyPasses& keyPasses(const KeyFormat& format);

}  // namespace trestle::cpu
