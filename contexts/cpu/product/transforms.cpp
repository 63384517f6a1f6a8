// Toom-Cook at the points 0, a, -a, b, -b and infinity.
#include "contexts/cpu/product/transforms.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/product/transforms.cpp"
#include <hwy/foreach_target.h>

#include "contexts/common/winograd.h"
#include "contexts/cpu/product/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

constexpr float a = nearWinogradPoint;
constexpr float b = farWinogradPoint;
constexpr float aa = a * a;
constexpr float bb = b * b;
// One over the product of a point's distances to the others. The filter's transform carries them.
constexpr float weight0 = 1 / (aa * bb);
constexpr float weightA = 1 / (2 * aa * (aa - bb));
constexpr float weightB = 1 / (2 * bb * (bb - aa));

HWY_INLINE Vector times(float factor, Vector x) { return factor == 1 ? x : hn::Mul(splat(factor), x); }
HWY_INLINE Vector plus(Vector y, float factor, Vector x) { return hn::MulAdd(splat(factor), x, y); }

/// Row j holds the coefficients of the polynomial whose roots are the finite points other than j.
HWY_INLINE void interpolate(const Vector (&in)[6], Vector (&out)[6]) {
  const Vector evenA = plus(in[4], -bb, in[2]);
  const Vector oddA = plus(in[3], -bb, in[1]);
  const Vector evenB = plus(in[4], -aa, in[2]);
  const Vector oddB = plus(in[3], -aa, in[1]);
  out[0] = plus(plus(in[4], -(aa + bb), in[2]), aa * bb, in[0]);
  out[1] = plus(evenA, a, oddA);
  out[2] = plus(evenA, -a, oddA);
  out[3] = plus(evenB, b, oddB);
  out[4] = plus(evenB, -b, oddB);
  out[5] = plus(plus(in[5], -(aa + bb), in[3]), aa * bb, in[1]);
}

/// A polynomial's values at the points, weighted if it is a filter's three taps.
template <int terms>
HWY_INLINE void evaluate(const Vector (&in)[terms], Vector (&out)[6]) {
  const auto atPair = [&](float point, float weight, int first) __attribute__((always_inline)) {
    const Vector even = times(terms == 3 ? weight : 1, plus(in[0], point * point, in[2]));
    const Vector odd = terms == 3 ? in[1] : plus(in[1], point * point, in[terms - 1]);
    const float factor = terms == 3 ? weight * point : point;
    out[first] = plus(even, factor, odd);
    out[first + 1] = plus(even, -factor, odd);
  };
  out[0] = times(terms == 3 ? weight0 : 1, in[0]);
  atPair(a, weightA, 1);
  atPair(b, weightB, 3);
  out[5] = in[terms - 1];
}

/// The transpose of evaluate.
template <int terms>
HWY_INLINE void sumPowers(const Vector (&in)[6], Vector (&out)[terms]) {
  constexpr float scaleA = terms == 3 ? weightA : 1;
  constexpr float scaleB = terms == 3 ? weightB : 1;
  const Vector evenA = hn::Add(in[1], in[2]);
  const Vector oddA = hn::Sub(in[1], in[2]);
  const Vector evenB = hn::Add(in[3], in[4]);
  const Vector oddB = hn::Sub(in[3], in[4]);
  out[0] = plus(plus(times(terms == 3 ? weight0 : 1, in[0]), scaleA, evenA), scaleB, evenB);
  out[1] = plus(times(scaleA * a, oddA), scaleB * b, oddB);
  if constexpr (terms == 3) {
    out[2] = plus(plus(in[5], scaleA * aa, evenA), scaleB * bb, evenB);
  } else {
    out[2] = plus(times(aa, evenA), bb, evenB);
    out[3] = plus(plus(in[5], aa * a, oddA), bb * b, oddB);
  }
}

/// Applies `line` to each row that `read` gives, then to each column unless `flat`, and hands the results to
/// `write`.
template <bool flat, int from, int to, void (*line)(const Vector (&)[from], Vector (&)[to]), class Read,
          class Write>
HWY_INLINE void bothWays(const Read& read, const Write& write) {
  Vector half[from][to];
  Vector in[from];
  TRESTLE_UNROLL
  for (int row = 0; row < (flat ? 1 : from); ++row) {
    TRESTLE_UNROLL
    for (int column = 0; column < from; ++column) in[column] = read(row, column);
    line(in, half[row]);
  }
  TRESTLE_UNROLL
  for (int column = 0; column < to; ++column) {
    if constexpr (flat) {
      write(0, column, half[0][column]);
      continue;
    }
    Vector out[to];
    TRESTLE_UNROLL
    for (int row = 0; row < from; ++row) in[row] = half[row][column];
    line(in, out);
    TRESTLE_UNROLL
    for (int row = 0; row < to; ++row) write(row, column, out[row]);
  }
}

HWY_INLINE bool has(const Square& square, int row, int column) {
  return ((square.present >> ((row * patchSide) + column)) & 1U) != 0;
}

HWY_INLINE int64_t offsetOf(const Square& square, int row, int column) {
  return square.corner + (row * square.rowPitch) + (column * square.pitch);
}

template <bool flat, int side, void (*line)(const Vector (&)[side], Vector (&)[patchSide])>
HWY_FLATTEN void into(float* planes, int64_t pitch, const float* base, const Square& square, int64_t count) {
  const Square place = square;
  for (int64_t i = 0; i < count; i += lanes) {
    bothWays<flat, side, patchSide, line>(
        [&](int row, int column) {
          return has(place, row, column) ? load(base + offsetOf(place, row, column) + i) : splat(0);
        },
        [&](int row, int column, Vector value) {
          store(value, planes + (((row * patchSide) + column) * pitch) + i);
        });
  }
}

template <bool flat, int side>
HWY_FLATTEN void outOf(float* base, const Square& square, const float* planes, int64_t pitch, int64_t count,
                       const Finish& finish) {
  const Square place = square;
  const Finish how = finish;
  for (int64_t i = 0; i < count; i += lanes) {
    bothWays<flat, patchSide, side, sumPowers<side>>(
        [&](int row, int column) { return load(planes + (((row * patchSide) + column) * pitch) + i); },
        [&](int row, int column, Vector value) {
          const int64_t at = offsetOf(place, row, column) + i;
          if (has(place, row, column)) store(finished(value, how, i, at, lanes), base + at);
        });
  }
}

template <bool flat>
constexpr Transforms all{into<flat, patchSide, interpolate>,
                         into<flat, 3, evaluate<3>>,
                         outOf<flat, tileSide>,
                         into<flat, tileSide, evaluate<tileSide>>,
                         outOf<flat, 3>,
                         flat ? 1 : tileSide,
                         flat ? 1 : patchSide};

const Transforms* table(int64_t filterRows) { return filterRows == 1 ? &all<true> : &all<false>; }

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(table);
const Transforms& transforms(int64_t filterRows) { return *HWY_DYNAMIC_DISPATCH(table)(filterRows); }

}  // namespace trestle::cpu
#endif
