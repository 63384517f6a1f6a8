#include "contexts/cpu/attention_steps.h"

#include <cfloat>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/attention_steps.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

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

/// Gives a vector for each column, from `column` on, with a lane for each key, from `first` on.
template <class T>
HWY_INLINE void readSquare(Vector (&square)[lanes], const BlockRows& keys, int64_t first, int64_t column) {
  if (column + lanes <= keys.width) {
    TRESTLE_UNROLL
    for (int64_t j = 0; j < lanes; ++j) square[j] = read<T>(keys, first + j, column, lanes);
  } else {
    Vector ragged[lanes];
    for (int64_t j = 0; j < lanes; ++j) ragged[j] = read<T>(keys, first + j, column, keys.width - column);
    TRESTLE_UNROLL
    for (int64_t j = 0; j < lanes; ++j) square[j] = ragged[j];
  }
  transpose(square);
}

template <class T>
void packKeys(float* to, const BlockRows& given) {
  const BlockRows keys = given;
  for (int64_t first = 0; first < keys.count; first += lanes) {
    for (int64_t column = 0; column < keys.width; column += lanes) {
      Vector square[lanes];
      readSquare<T>(square, keys, first, column);
      TRESTLE_UNROLL
      for (int64_t i = 0; i < lanes; ++i) store(square[i], to + ((column + i) * blockKeys) + first);
    }
  }
}

template <class T>
void scoreFew(float* scores, const float* queries, const BlockRows& given, const float* biases) {
  const BlockRows keys = given;
  const int64_t pitch = roundUp(keys.width, lanes);
  for (int64_t first = 0; first < keys.count; first += lanes) {
    for (int64_t start = 0; start < pitch; start += longestSum) {
      Vector sums[fewRows];
      TRESTLE_UNROLL
      for (Vector& sum : sums) sum = splat(0);
      for (int64_t column = start; column < std::min(start + longestSum, pitch); column += lanes) {
        Vector square[lanes];
        readSquare<T>(square, keys, first, column);
        TRESTLE_UNROLL
        for (int64_t i = 0; i < lanes; ++i) {
          TRESTLE_UNROLL
          for (int r = 0; r < fewRows; ++r)
            sums[r] = hn::MulAdd(splat(queries[(r * pitch) + column + i]), square[i], sums[r]);
        }
      }
      TRESTLE_UNROLL
      for (int r = 0; r < fewRows; ++r) {
        float* const to = scores + (r * blockKeys) + first;
        store(hn::Add(sums[r], load(start == 0 ? biases + first : to)), to);
      }
    }
  }
}

/// The columns from `column` on: that many whole vectors, or with one vector what is left.
template <class T, int vectors>
HWY_INLINE void weighColumns(float* parts, int64_t pitch, const float* weights, const BlockRows& values,
                             int64_t column) {
  const int64_t count = vectors == 1 ? values.width - column : lanes;
  Vector sums[fewRows * vectors];
  TRESTLE_UNROLL
  for (Vector& sum : sums) sum = splat(0);
  for (int64_t j = 0; j < values.count; ++j) {
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const Vector value = read<T>(values, j, column + (v * lanes), count);
      TRESTLE_UNROLL
      for (int r = 0; r < fewRows; ++r)
        sums[(r * vectors) + v] =
            hn::MulAdd(splat(weights[(r * blockKeys) + j]), value, sums[(r * vectors) + v]);
    }
  }
  TRESTLE_UNROLL
  for (int k = 0; k < fewRows * vectors; ++k)
    store(sums[k], parts + (k / vectors * pitch) + column + (k % vectors * lanes));
}

template <class T>
void weighFew(float* parts, int64_t pitch, const float* weights, const BlockRows& given) {
  constexpr int vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
  const BlockRows values = given;
  int64_t column = 0;
  for (; column + (vectors * lanes) <= values.width; column += vectors * lanes)
    weighColumns<T, vectors>(parts, pitch, weights, values, column);
  for (; column < values.width; column += lanes) weighColumns<T, 1>(parts, pitch, weights, values, column);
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
constexpr AttentionSteps steps{widen<T>,    packValues<T>, packKeys<T>, scoreFew<T>,
                               weighFew<T>, exponentiate,  merge,       finish<T>};

const AttentionSteps* stepsFor(DType dtype) {
  return dtype == DType::f32 ? &steps<float> : &steps<hwy::float16_t>;
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(stepsFor);
const AttentionSteps& attentionSteps(DType dtype) { return *HWY_DYNAMIC_DISPATCH(stepsFor)(dtype); }

}  // namespace trestle::cpu
#endif
