#include "contexts/cpu/product/microkernel.h"

#include "contexts/cpu/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/product/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"
#include "contexts/cpu/product/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// Six rows of sums, a row of b and an element of a must fit in the registers: 32 of them, or 16.
constexpr int mostVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

constexpr int64_t panelWidth = mostVectors * lanes;

template <int height, int vectors>
HWY_INLINE void eachSum(const auto& action) {
  TRESTLE_UNROLL
  for (int i = 0; i < height; ++i) {
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) action(i, v);
  }
}

template <int height, int vectors>
HWY_INLINE void addProducts(Vector (&sums)[height][vectors], const float* const (&a)[height],
                            const Block& block) {
  const float* b = block.b;
  const int64_t bPitch = block.bPitch != 0 ? block.bPitch : vectors * lanes;
  const int64_t* offset = block.aDepth;
  const int64_t* const end = offset + block.depth;
  Vector earlier[height][vectors];
  for (bool isFirst = true;; isFirst = false) {
    const int64_t* const rest = offset + std::min(end - offset, longestSum);
    do {
      Lookahead::Stretch stretch{b, 0, rest - offset};
      if (block.ahead != nullptr) block.ahead->next<height * vectors>(stretch);
      const int64_t* const pause = offset + stretch.steps;
      do {
        if constexpr (height * vectors >= Lookahead::longStep) __builtin_prefetch(stretch.first, 0, 2);
        stretch.first += stretch.stride;
        Vector right[vectors];
        TRESTLE_UNROLL
        for (int v = 0; v < vectors; ++v) right[v] = load(b + (v * lanes));
        TRESTLE_UNROLL
        for (int i = 0; i < height; ++i) {
          const Vector factor = splat(a[i][*offset]);
          TRESTLE_UNROLL
          for (int v = 0; v < vectors; ++v) sums[i][v] = hn::MulAdd(factor, right[v], sums[i][v]);
        }
        b += bPitch;
      } while (++offset != pause);
    } while (offset != rest);
    if (!isFirst)
      eachSum<height, vectors>([&](int i, int v) __attribute__((always_inline)) {
        sums[i][v] = hn::Add(sums[i][v], earlier[i][v]);
      });
    if (offset == end) break;
    eachSum<height, vectors>([&](int i, int v) __attribute__((always_inline)) {
      earlier[i][v] = sums[i][v];
      sums[i][v] = hn::Zero(floats);
    });
    // They must wait in memory, and leave the registers to the new sums.
    asm("" : : "r"(earlier) : "memory");
  }
}

/// Takes `height` rows at a time from `row` on, while too many are left for a lower tile, and returns the
/// next. Rows past the last repeat it and are not stored: a low tile would only wait for its own sums.
template <int height, int vectors>
HWY_NOINLINE int64_t multiplyRows(const Block& block, int64_t row) {
  for (; row + (height > 4 ? 4 : height / 2) < block.rows; row += height) {
    const int64_t left = block.rows - row;
    Vector sums[height][vectors];
    const float* a[height];
    TRESTLE_UNROLL
    for (int i = 0; i < height; ++i) {
      a[i] = block.a + block.aRows[row + std::min<int64_t>(i, left - 1)];
      TRESTLE_UNROLL
      for (int v = 0; v < vectors; ++v) sums[i][v] = hn::Zero(floats);
    }

    const auto fetchTile = [&](const float* corner) __attribute__((always_inline)) {
      for (int64_t i = 0; i < std::min<int64_t>(height, left); ++i) {
        TRESTLE_UNROLL
        for (int64_t j = 0; j < vectors * lanes; j += lineFloats)
          __builtin_prefetch(corner + block.cRows[row + i] + j);
      }
    };
    if (block.finish.addend != nullptr) fetchTile(block.finish.addend);
    if (block.accumulate && block.ahead != nullptr) fetchTile(block.c);

    addProducts<height, vectors>(sums, a, block);

    const Finish finish = block.finish;
    const bool accumulate = block.accumulate;
    const int64_t last = block.columns - ((vectors - 1) * lanes);
    float* const c = block.c;
    const int64_t* const starts = block.cRows + row;
    const auto storeAll = [&](const Finish& how, bool adds, int64_t tail) __attribute__((always_inline)) {
      TRESTLE_UNROLL
      for (int i = 0; i < height; ++i) {
        if (i >= left) break;
        const int64_t start = starts[i];
        TRESTLE_UNROLL
        for (int v = 0; v < vectors; ++v) {
          const int64_t count = v + 1 < vectors ? lanes : tail;
          const int64_t at = start + (v * lanes);
          const Vector sum = adds ? hn::Add(sums[i][v], load(c + at, count)) : sums[i][v];
          store(finished(sum, how, v * lanes, at, count), c + at, count);
        }
      }
    };
    // With a small depth the stores weigh as much as the sums, so the usual cases are free of branches.
    const bool whole = finish.addend == nullptr && last == lanes;
    if (whole && finish.bias != nullptr && finish.relu && !accumulate) {
      storeAll({finish.bias, nullptr, true}, false, lanes);
    } else if (!whole || finish.bias != nullptr || finish.relu) {
      storeAll(finish, accumulate, last);
    } else if (accumulate) {
      storeAll({}, true, lanes);
    } else {
      storeAll({}, false, lanes);
    }
  }
  return row;
}

/// The rows of a whole panel from `row` on, at most eight, as two tiles of half its width.
void multiplyHalves(const Block& block, int64_t row) {
  constexpr int64_t half = panelWidth / 2;
  Block part = block;
  part.columns = half;
  part.bPitch = block.bPitch != 0 ? block.bPitch : panelWidth;
  multiplyRows<8, mostVectors / 2>(part, row);
  part.b += half;
  part.c += half;
  part.finish = block.finish.at(half, half);
  multiplyRows<8, mostVectors / 2>(part, row);
}

template <int vectors = mostVectors>
void multiply(const Block& block) {
  if constexpr (vectors > 1) {
    if (block.columns <= (vectors - 1) * lanes) return multiply<vectors - 1>(block);
  }
  // A tile of one or two rows would wait for b, and take almost as long as one of six.
  if (vectors == 4 && block.columns == panelWidth && block.rows > 6 && (block.rows - 1) % 6 < 2) {
    Block first = block;
    first.rows -= 6 + (block.rows % 6);
    multiplyRows<6, mostVectors>(first, 0);
    multiplyHalves(block, first.rows);
    return;
  }
  int64_t row = multiplyRows<vectors == mostVectors ? 6 : 8, vectors>(block, 0);
  if (row < block.rows) row = multiplyRows<4, vectors>(block, row);
  if (row < block.rows) row = multiplyRows<2, vectors>(block, row);
  if (row < block.rows) multiplyRows<1, vectors>(block, row);
}

HWY_FLATTEN void applyGelu(float* first, const int64_t* starts, int64_t rows, int64_t columns, float factor) {
  for (int64_t i = 0; i < rows; ++i) {
    float* const row = first + starts[i];
    for (int64_t j = 0; j < columns; j += lanes)
      store(hn::Mul(math::gelu(load(row + j, columns - j)), splat(factor)), row + j, columns - j);
  }
}

/// A square of vectors, of which `columns` by `depth` exist.
HWY_INLINE void packSquare(float* to, int64_t width, const float* from, int64_t stride, int64_t columns,
                           int64_t depth) {
  Vector square[lanes];
  TRESTLE_UNROLL
  for (int64_t j = 0; j < lanes; ++j) square[j] = j < columns ? load(from + (j * stride), depth) : splat(0);
  transpose(square);
  TRESTLE_UNROLL
  for (int64_t k = 0; k < lanes; ++k) {
    if (k < depth) store(square[k], to + (k * width));
  }
}

void packTransposed(float* to, const float* from, int64_t stride, int64_t depth, int64_t columns) {
  for (int64_t j = 0; j < columns; j += lanes) {
    const int64_t panel = j / panelWidth * panelWidth;
    const int64_t width = std::min(panelWidth, roundUp(columns - panel, lanes));
    for (int64_t k = 0; k < depth; k += lanes) {
      float* const corner = to + (panel * depth) + (k * width) + (j - panel);
      if (j + lanes <= columns && k + lanes <= depth) {
        packSquare(corner, width, from + (j * stride) + k, stride, lanes, lanes);
      } else {
        packSquare(corner, width, from + (j * stride) + k, stride, columns - j, depth - k);
      }
    }
  }
}

void pack(float* to, const float* from, int64_t depthStride, int64_t columnStride, int64_t depth,
          int64_t columns) {
  if (columnStride != 1) {
    packTransposed(to, from, columnStride, depth, columns);
    return;
  }
  const int64_t whole = columns / panelWidth * panelWidth;
  const int64_t width = roundUp(columns - whole, lanes);
  for (int64_t k = 0; k < depth; ++k, from += depthStride) {
    for (int64_t panel = 0; panel < whole; panel += panelWidth) {
      TRESTLE_UNROLL
      for (int64_t j = 0; j < panelWidth; j += lanes)
        store(load(from + panel + j), to + (panel * depth) + (k * panelWidth) + j);
    }
    for (int64_t j = 0; j < width; j += lanes)
      store(load(from + whole + j, columns - whole - j), to + (whole * depth) + (k * width) + j);
  }
}

void copyRuns(float* to, int64_t pitch, const float* from, const int64_t* starts, int64_t runs,
              int64_t length) {
  for (int64_t k = 0; k < runs; ++k, to += pitch) {
    const float* run = from + starts[k];
    for (int64_t i = 0; i < length; i += lanes) store(load(run + i, length - i), to + i, length - i);
  }
}

void sum(float* to, const float* from, int64_t parts, int64_t pitch, int64_t length, const Finish& finish) {
  const Finish how = finish;
  for (int64_t i = 0; i < length; i += lanes) {
    Vector total = load(from + i, length - i);
    for (int64_t part = 1; part < parts; ++part)
      total = hn::Add(total, load(from + (part * pitch) + i, length - i));
    store(finished(total, how, i, i, length - i), to + i, length - i);
  }
}

const Microkernel* table() {
  static constexpr Microkernel all{lanes, panelWidth, multiply<>, pack, copyRuns, sum, applyGelu};
  return &all;
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(table);
const Microkernel& microkernel() { return *HWY_DYNAMIC_DISPATCH(table)(); }

}  // namespace trestle::cpu
#endif
