// The innermost loops of every f32 matrix product and convolution.
#pragma once

#include <array>

#include "contexts/cpu/team.h"

namespace trestle::cpu {

constexpr int64_t lineFloats = cacheLine / sizeof(float);

/// What happens to a finished sum: relu(sum + bias + addend), each part optional.
struct Finish {
  /// One for each column.
  const float* bias = nullptr;
  /// Laid out like the result.
  const float* addend = nullptr;
  bool relu = false;

  /// For the part of the result that starts at this column and this many elements in.
  Finish at(int64_t column, int64_t offset) const {
    return {bias != nullptr ? bias + column : nullptr, addend != nullptr ? addend + offset : nullptr, relu};
  }
};

/// Memory that will be needed next. The microkernel brings it into the cache bit by bit while it multiplies.
class Lookahead {
 public:
  /// `runs` runs of `length` floats, `stride` apart.
  struct Region {
    /// As the source of a call to Microkernel::pack.
    static Region matrix(const float* first, int64_t depthStride, int64_t columnStride, int64_t depth,
                         int64_t columns) {
      return columnStride == 1 ? Region{first, columns, depth, depthStride}
                               : Region{first, depth, columns, columnStride};
    }

    /// Returns how many of `lines` are left over.
    [[gnu::always_inline]] int64_t fetch(int64_t lines) {
      Region rest = *this;
      while (lines > 0 && rest.runs > 0) {
        for (; rest.done < rest.length && lines > 0; rest.done += lineFloats, --lines)
          isWritten ? __builtin_prefetch(rest.first + rest.done, 1)
                    : __builtin_prefetch(rest.first + rest.done, 0, 2);
        if (rest.done >= rest.length)
          rest = {rest.first + rest.stride, rest.length, rest.runs - 1, rest.stride, isWritten};
      }
      *this = rest;
      return lines;
    }

    const float* first = nullptr;
    int64_t length = 0;
    int64_t runs = 0;
    int64_t stride = 0;
    bool isWritten = false;
    int64_t done = 0;
  };

  /// Regions past the limit are left out.
  void add(const Region& region) {
    if (count_ < regions_.size() && region.length > 0) regions_[count_++] = region;
  }

  [[gnu::always_inline]] void fetch(int64_t lines) {
    if (urgent.runs > 0) lines = urgent.fetch(lines);
    while (lines > 0 && next_ < count_) {
      lines = regions_[next_].fetch(lines);
      if (lines > 0) ++next_;
    }
  }

  /// Goes before those that were added.
  Region urgent;

 private:
  std::array<Region, 16> regions_;
  size_t count_ = 0;
  size_t next_ = 0;
};

/// c[cRows[i] + j] = sum over k of a[aRows[i] + aDepth[k]] * b[k * panel width + j].
/// With tables of offsets, a can be a matrix in any layout or the windows of an image, with no copy.
struct Block {
  const float* a;
  const int64_t* aRows;
  const int64_t* aDepth;
  /// A packed panel; see Microkernel::pack.
  const float* b;
  float* c;
  const int64_t* cRows;
  int64_t rows;
  int64_t depth;
  /// At most Microkernel::panelWidth.
  int64_t columns;
  /// Add to c. Rows are updated one after another, so they may overlap.
  bool accumulate = false;
  Finish finish;
  Lookahead* ahead = nullptr;
  /// If not 0, b is not packed: its rows are this far apart, and the columns are whole vectors.
  int64_t bPitch = 0;
};

/// Rows are best given to the microkernel in multiples of this.
constexpr int64_t rowGrain = 24;

struct Microkernel {
  /// Floats in a vector, and in the widest panel.
  int64_t lanes;
  int64_t panelWidth;

  void (*multiply)(const Block& block);
  /// Copies from[k * depthStride + j * columnStride], where one stride is 1, into panels. The panel of the
  /// columns from j on starts at to[j * depth]; its rows are padded with zeros to whole vectors.
  void (*pack)(float* to, const float* from, int64_t depthStride, int64_t columnStride, int64_t depth,
               int64_t columns);
  /// to[k * pitch + i] = from[starts[k] + i], for i below `length`.
  void (*copyRuns)(float* to, int64_t pitch, const float* from, const int64_t* starts, int64_t runs,
                   int64_t length);
  /// to = finish(the sum of `parts` arrays, `pitch` apart), for one row. `to` may be the first of them.
  void (*sum)(float* to, const float* from, int64_t parts, int64_t pitch, int64_t length,
              const Finish& finish);
};

/// The best that this processor runs.
const Microkernel& microkernel();

}  // namespace trestle::cpu
