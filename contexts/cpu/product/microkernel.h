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

    const float* first = nullptr;
    int64_t length = 0;
    int64_t runs = 0;
    int64_t stride = 0;
    bool isWritten = false;
    int64_t done = 0;
  };

  /// Each of so many steps of the microkernel fetches an address. A burst of fetches would stall the sums.
  struct Stretch {
    const float* first;
    int64_t stride;
    int64_t steps;
  };

  /// Steps with fewer multiply-adds have no load to spare, and get short bursts instead.
  static constexpr int longStep = 16;

  /// Regions past the limit are left out.
  void add(const Region& region) {
    if (count_ < regions_.size() && region.length > 0 && region.runs > 0) regions_[count_++] = region;
  }

  /// Starts just in time for the end of this many multiply-adds, which would push early lines out again.
  void finishWith(int64_t multiplyAdds) {
    wait_ = multiplyAdds;
    for (size_t i = 0; i < count_; ++i) wait_ -= regions_[i].length * regions_[i].runs * (workPerFloat + 1);
  }

  /// Says what the stretch fetches, if anything, and may shorten it. A step has `work` multiply-adds.
  template <int64_t work>
  [[gnu::always_inline]] void next(Stretch& stretch) {
    if (isDone()) return;
    if (wait_ > 0) {
      wait_ -= stretch.steps * work;
      return;
    }
    constexpr int64_t stride = divideUp(work, workPerFloat);
    // Fetching for a write takes another instruction, so that comes in bursts too.
    if (work >= longStep && !current().isWritten) {
      const Region& region = current();
      stretch = {region.first + region.done, stride,
                 std::min(stretch.steps, divideUp(region.length - region.done, stride))};
      pass(stretch.steps * stride);
      return;
    }
    stretch.steps = std::min(stretch.steps, 16 * lineFloats / stride);
    for (int64_t left = stretch.steps * stride; left > 0 && !isDone();) {
      const Region& region = current();
      const int64_t floats = roundUp(std::min(left, region.length - region.done), lineFloats);
      for (const float *line = region.first + region.done, *end = line + floats; line < end;
           line += lineFloats)
        region.isWritten ? __builtin_prefetch(line, 1) : __builtin_prefetch(line, 0, 2);
      left -= floats;
      pass(floats);
    }
  }

  /// Goes before those that were added.
  Region urgent;

 private:
  bool isDone() const { return urgent.runs <= 0 && next_ == count_; }
  Region& current() { return urgent.runs > 0 ? urgent : regions_[next_]; }

  [[gnu::always_inline]] void pass(int64_t floats) {
    Region& region = current();
    region.done += floats;
    if (region.done < region.length) return;
    region = {region.first + region.stride, region.length, region.runs - 1, region.stride, region.isWritten};
    if (&region != &urgent && region.runs == 0) ++next_;
  }

  /// Memory can deliver a float in the time of this many multiply-adds of vectors.
  static constexpr int64_t workPerFloat = 3;

  std::array<Region, 16> regions_;
  size_t count_ = 0;
  size_t next_ = 0;
  int64_t wait_ = 0;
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

/// A sum is put aside after this many terms, and a new one begun. One long sum would lose several times more.
constexpr int64_t longestSum = 64;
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
  /// Turns each row from first[starts[i]] on into `factor` times its GELU.
  void (*gelu)(float* first, const int64_t* starts, int64_t rows, int64_t columns, float factor);
};

/// The best that this processor runs.
const Microkernel& microkernel();

}  // namespace trestle::cpu
