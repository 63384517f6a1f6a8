// Plain loops over the shared formulas, which the compiler vectorises for each of Highway's targets.
#include "contexts/cpu/loop/primitives.h"

#include <cfloat>

#include "contexts/cpu/loop/vector_libm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/loop/primitives.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"
#include "contexts/cpu/loop/moves-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

template <class T>
using Formula = T (*)(T, T, T);

/// Applies `function` to as many arguments as there are `numbers`.
template <class To, class From, auto function, int... numbers>
void sweep(void* out, const Argument* arguments, int64_t count) {
  const From* from[] = {static_cast<const From*>(arguments[numbers].data)...};
  const int64_t steps[] = {arguments[numbers].step...};
  for (To *to = static_cast<To*>(out), *end = to + count; to < end; to += blockLength) {
#pragma GCC ivdep
#pragma GCC unroll 4
    for (int64_t i = 0; i < blockLength; ++i) to[i] = function(from[numbers][i]...);
    // A block of these is one line. Widening pauses between tiles, so the processor does not fetch far ahead.
    if constexpr (std::is_same_v<From, BFloat16>) __builtin_prefetch(from[0] + (64 * blockLength));
    ((from[numbers] += steps[numbers]), ...);
  }
}

template <Vector (*function)(Vector)>
HWY_FLATTEN void sweepVectors(void* out, const Argument* arguments, int64_t count) {
  const auto* from = static_cast<const float*>(arguments[0].data);
  const int64_t step = arguments[0].step;
  for (float *to = static_cast<float*>(out), *end = to + count; to < end; to += blockLength, from += step) {
    for (int64_t i = 0; i < blockLength; i += lanes) store(function(load(from + i)), to + i);
  }
}

template <class T, Formula<T> function>
HWY_INLINE T withTwo(T a, T b) {
  return function(a, b, T{});
}
template <class T, Formula<T> function>
HWY_INLINE T withOne(T a) {
  return function(a, T{}, T{});
}

template <class T, Formula<T> function, int arity>
constexpr Compute sweepOf() {
  if constexpr (arity == 1)
    return sweep<T, T, withOne<T, function>, 0>;
  else if constexpr (arity == 2)
    return sweep<T, T, withTwo<T, function>, 0, 1>;
  else
    return sweep<T, T, function, 0, 1, 2>;
}

template <class T>
Compute formulaOf(Prim prim) {
#define X(name, arity, formula) \
  case Prim::name: return sweepOf<T, primitives::name<T>, arity>();
  switch (prim) {
    TRESTLE_NUMBER_PRIMITIVES(X)
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    switch (prim) {
      TRESTLE_FLOAT_PRIMITIVES(X)
      default: break;
    }
  } else {
    switch (prim) {
      TRESTLE_INTEGER_PRIMITIVES(X)
      default: break;
    }
  }
#undef X
  return nullptr;
}

template <class F>
auto visitComputeType(DType type, const F& action) {
  if (type == DType::f32) return action(float{});
  if (type == DType::f64) return action(double{});
  return type == DType::i64 ? action(int64_t{}) : action(uint32_t{});
}

HWY_INLINE double horner([[maybe_unused]] double x, double first, auto... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + (x * horner(x, rest...));
  }
}

/// 2^(y log2 x) in double, where short series are enough. x is +0, or positive and normal; y is finite.
HWY_INLINE float plainPower(float x, float y) {
  // x = 2^octaves * m, with m within a half octave of 1.
  const int32_t octaves = (std::bit_cast<int32_t>(x) - std::bit_cast<int32_t>(0.70710678F)) >> 23;
  const double m = std::bit_cast<float>(std::bit_cast<int32_t>(x) - (octaves * (1 << 23)));
  const double s = (m - 1) / (m + 1);
  const double logM = 2 * s * horner(s * s, 1., 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11);
  const double logX = (x == 0 ? -FLT_MAX : static_cast<float>(octaves)) + (logM * std::numbers::log2e);
  const double power = std::clamp((x == 0 && y != 0 ? std::copysign(1.F, y) : y) * logX, -200.0, 200.0);
  // Adding this rounds to an integer, and leaves it in the lowest bits with the exponent's bias.
  constexpr double rounder = 0x1.8p52 + 1023;
  const double shifted = power + rounder;
  const double r = (power - (shifted - rounder)) * std::numbers::ln2;
  const double series = horner(r, 1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  return static_cast<float>(series * std::bit_cast<double>(std::bit_cast<uint64_t>(shifted) << 52U));
}

/// The rare arguments that plainPower does not take go to the library one by one.
void power(void* out, const Argument* arguments, int64_t count) {
  const auto isPlain = [](float x, float y) HWY_ATTR {
    const auto bits = std::bit_cast<uint32_t>(x);
    return (int{bits - 0x800000U < 0x7f000000U} | int{bits == 0}) & int{std::abs(y) <= FLT_MAX};
  };
  const auto* x = static_cast<const float*>(arguments[0].data);
  const auto* y = static_cast<const float*>(arguments[1].data);
  for (float *to = static_cast<float*>(out), *end = to + count; to < end; to += blockLength) {
    float powers[blockLength];
    int plain = 1;
    for (int64_t i = 0; i < blockLength; ++i) {
      powers[i] = plainPower(x[i], y[i]);
      plain &= isPlain(x[i], y[i]);
    }
    for (int64_t i = 0; plain == 0 && i < blockLength; ++i) {
      if (isPlain(x[i], y[i]) == 0) powers[i] = std::pow(x[i], y[i]);
    }
    std::copy_n(powers, blockLength, to);
    x += arguments[0].step;
    y += arguments[1].step;
  }
}

Compute formula(Prim prim, DType type) {
  if (type == DType::f32) {
    switch (prim) {
      case Prim::pow: return power;
      case Prim::exp: return sweepVectors<math::exp>;
      case Prim::expm1: return sweepVectors<math::expm1>;
      case Prim::log: return sweepVectors<math::log>;
      case Prim::log1p: return sweepVectors<math::log1p>;
      case Prim::tanh: return sweepVectors<math::tanh>;
      case Prim::sigmoid: return sweepVectors<math::sigmoid>;
      case Prim::erf: return sweepVectors<math::erf>;
      case Prim::sin: return sweepVectors<math::sin>;
      case Prim::cos: return sweepVectors<math::cos>;
      default: break;
    }
  }
  return visitComputeType(type, [&]<class T>(T) { return formulaOf<T>(prim); });
}

HWY_INLINE float multiplyAdd(float a, float b, float c) { return (a * b) + c; }
HWY_INLINE float multiplySubtract(float a, float b, float c) { return (a * b) - c; }
HWY_INLINE float subtractProduct(float a, float b, float c) { return c - (a * b); }
HWY_INLINE float selectLess(float a, float b, float c, float d) { return a < b ? c : d; }
HWY_INLINE float selectLessEqual(float a, float b, float c, float d) { return a <= b ? c : d; }
HWY_INLINE float sign(float a) {
  const float number = a == 0 ? 0 : std::copysign(1.F, a);
  return std::isnan(a) ? NAN : number;
}
HWY_INLINE uint32_t shiftXor(uint32_t a, uint32_t b, uint32_t c) { return (a >> (b & 31U)) ^ c; }

Compute pair(Pair pair) {
  switch (pair) {
    case Pair::sign: return sweep<float, float, sign, 0>;
    case Pair::gelu: return sweepVectors<math::gelu>;
    case Pair::shiftXor: return sweepOf<uint32_t, shiftXor, 3>();
    case Pair::multiplyAdd: return sweepOf<float, multiplyAdd, 3>();
    case Pair::multiplySubtract: return sweepOf<float, multiplySubtract, 3>();
    case Pair::subtractProduct: return sweepOf<float, subtractProduct, 3>();
    case Pair::selectLess: return sweep<float, float, selectLess, 0, 1, 2, 3>;
    case Pair::selectLessEqual: break;
  }
  return sweep<float, float, selectLessEqual, 0, 1, 2, 3>;
}

template <class T>
constexpr bool isComputeType = sizeof(T) == 8 || std::is_same_v<T, float> || std::is_same_v<T, uint32_t>;

template <class To, class From>
HWY_INLINE To throughI32(From value) {
  return static_cast<To>(static_cast<int32_t>(value));
}

/// Floats that all fit in an i32, as most do, need none of the care that `convert` takes.
template <class To, class From>
void truncate(void* out, const Argument* arguments, int64_t count) {
  using Bits = hwy::UnsignedFromSize<sizeof(From)>;
  const auto* from = static_cast<const From*>(arguments[0].data);
  // As unsigned bits, sizes keep their order, and a NaN is above them all.
  const int64_t checked = arguments[0].step == 0 ? blockLength : (count + blockLength - 1) & -blockLength;
  Bits largest = 0;
  for (int64_t i = 0; i < checked; ++i) largest = std::max<Bits>(largest, std::bit_cast<Bits>(from[i]) << 1U);
  const bool large = largest >= std::bit_cast<Bits>(From{0x1p31}) << 1U;
  (large ? sweep<To, From, convert<To, From>, 0> : sweep<To, From, throughI32<To, From>, 0>)(out, arguments,
                                                                                             count);
}

#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64
/// Between f32 and f16, by the processor's own instructions.
template <class To, class From>
void convertHalves(void* out, const Argument* arguments, int64_t count) {
  constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  const auto* from = static_cast<const From*>(arguments[0].data);
  const int64_t step = arguments[0].step;
  for (To *to = static_cast<To*>(out), *end = to + count; to < end; to += blockLength, from += step) {
    for (int64_t i = 0; i < blockLength; i += lanes) {
      if constexpr (std::is_same_v<To, float>) {
        store(hn::PromoteTo(floats, hn::LoadU(halves, from + i)), to + i);
      } else {
        hn::StoreU(hn::DemoteTo(halves, load(from + i)), halves, to + i);
      }
    }
  }
}
#endif

/// The code of an 8-bit float with so many bits of mantissa, as `encode` in graph/encodings.h gives it.
template <uint32_t digits, uint32_t overflow, uint32_t nan>
HWY_INLINE uint32_t toFp8(float value) {
  constexpr uint32_t dropped = 23 - digits;
  constexpr uint32_t biasGap = (128U - (1U << (6 - digits))) << 23U;
  const float size = std::abs(value);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t normal =
      (bits - biasGap + ((1U << (dropped - 1)) - 1) + ((bits >> dropped) & 1U)) >> dropped;
  // The last place of this is the smallest subnormal, so adding it rounds.
  constexpr uint32_t rounder = biasGap + ((dropped + 1) << 23U);
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + std::bit_cast<float>(rounder)) - rounder;
  const uint32_t code = bits < biasGap + (1U << 23U) ? subnormal : std::min(normal, overflow);
  return std::isnan(value) ? nan : code | (std::bit_cast<uint32_t>(value) >> 31U << 7U);
}

/// The bytes have a loop of their own: a block of them is less than a wide vector.
template <uint32_t (*code)(float)>
void encodeBytes(void* out, const Argument* arguments, int64_t count) {
  const auto* from = static_cast<const float*>(arguments[0].data);
  const int64_t step = arguments[0].step;
  constexpr hn::ScalableTag<int32_t> words;
  constexpr hn::Rebind<uint8_t, hn::ScalableTag<int32_t>> bytes;
  for (uint8_t *to = static_cast<uint8_t*>(out), *end = to + count; to < end;
       to += blockLength, from += step) {
    int32_t codes[blockLength];
    for (int64_t i = 0; i < blockLength; ++i) codes[i] = static_cast<int32_t>(code(from[i]));
    for (int64_t i = 0; i < blockLength; i += lanes)
      hn::StoreU(hn::DemoteTo(bytes, hn::LoadU(words, codes + i)), bytes, to + i);
  }
}

Compute conversion(DType from, DType to) {
  if (from == to && byteSize(to, 1) == 1) from = to = DType::u8;
  if (to == DType::f8e4m3) return from == DType::f32 ? encodeBytes<toFp8<3, 0x7f, 0x7f>> : nullptr;
  if (to == DType::f8e5m2) return from == DType::f32 ? encodeBytes<toFp8<2, 0x7c, 0x7e>> : nullptr;
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64
  if (from == DType::f32 && to == DType::f16) return convertHalves<hwy::float16_t, float>;
  if (from == DType::f16 && to == DType::f32) return convertHalves<float, hwy::float16_t>;
#endif
  return visit(from, [&]<class From>(From) {
    return visit(to, []<class To>(To) -> Compute {
      if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
        return truncate<To, From>;
      } else if constexpr (isComputeType<From> || isComputeType<To> || std::is_same_v<From, To>) {
        return sweep<To, From, convert<To, From>, 0>;
      } else {
        return nullptr;
      }
    });
  });
}

template <class T, Formula<T> combine>
struct Reduction {
  static constexpr hn::ScalableTag<T> tag{};
  static constexpr int64_t span = hn::MaxLanes(tag);
  // As types, because under UBSan GCC does not compare the addresses of functions while it compiles.
  template <Formula<T> other>
  static constexpr bool is = std::is_same_v<Reduction, Reduction<T, other>>;
  static constexpr bool adds = is<primitives::add<T>>;
  static constexpr bool maximises = is<primitives::maximum<T>>;
  using Lanes = hn::Vec<hn::ScalableTag<T>>;

  static HWY_INLINE void into(T* totals, const T* values, int64_t count) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) totals[i] = combine(totals[i], values[i], T{});
  }

  static void accumulate(void* totals, const void* values, int64_t count) {
    into(static_cast<T*>(totals), static_cast<const T*>(values), count);
  }

  static HWY_INLINE Lanes combined(Lanes a, Lanes b) {
    if constexpr (adds) return hn::Add(a, b);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // These instructions give b if either is a NaN.
    return hn::IfThenElse(hn::Eq(a, a), maximises ? hn::Max(a, b) : hn::Min(a, b), a);
#else
    return hn::IfThenElse(hn::Or(maximises ? hn::Gt(a, b) : hn::Lt(a, b), hn::Not(hn::Eq(a, a))), a, b);
#endif
  }

  template <bool multiplies>
  struct Terms {
    const T* values;
    const T* factors;

    HWY_INLINE T one(int64_t i) const { return multiplies ? values[i] * factors[i] : values[i]; }
    HWY_INLINE Lanes at(int64_t i) const {
      if constexpr (multiplies) return hn::Mul(hn::LoadU(tag, values + i), hn::LoadU(tag, factors + i));
      return hn::LoadU(tag, values + i);
    }

    /// At least a vector's worth, down to one vector.
    HWY_INLINE Lanes fold(int64_t first, int64_t count) const {
      const int64_t end = first + count;
      Lanes total = at(first);
      int64_t i = first + span;
      // Comparing takes enough instructions to keep the processor from reading far ahead by itself. Only a
      // tensor has so long a run: past a register there is nothing to fetch.
      const int64_t lead = count > 2048 ? 1024 : 0;
      for (; i + (4 * span) <= end; i += 4 * span) {
        TRESTLE_UNROLL
        for (int64_t v = 0; v < (adds ? 0 : 4); ++v) __builtin_prefetch(values + i + lead + (v * span));
        total = combined(
            total, combined(combined(at(i), at(i + span)), combined(at(i + (2 * span)), at(i + (3 * span)))));
      }
      for (; i + span <= end; i += span) total = combined(total, at(i));
      // The last vector overlaps the one before, which matters only to a sum.
      const Lanes last = at(end - span);
      return combined(total, adds ? hn::IfThenZeroElse(hn::FirstN(tag, span - (end - i)), last) : last);
    }

    HWY_INLINE void condense(T* totals, int64_t count) const {
      if (count >= span) hn::StoreU(combined(hn::LoadU(tag, totals), fold(0, count)), tag, totals);
      for (int64_t i = 0; count < span && i < count; ++i) totals[0] = combine(totals[0], one(i), T{});
    }

    HWY_INLINE void acrossRows(T* out, int64_t rows, int64_t width) const {
      for (int64_t row = 0, first = 0; row < rows; ++row, first += width) {
        T total = width < span ? one(first) : hn::GetLane(acrossLanes(fold(first, width)));
#pragma GCC unroll 4
        for (int64_t i = 1; width < span && i < width; ++i) total = combine(total, one(first + i), T{});
        out[row] = total;
      }
    }
  };

  static HWY_INLINE Lanes acrossLanes(Lanes x) {
    if (adds || !hn::AllTrue(tag, hn::Eq(x, x))) return hn::SumOfLanes(tag, x);  // Which keeps a NaN.
    return maximises ? hn::MaxOfLanes(tag, x) : hn::MinOfLanes(tag, x);
  }

  template <class Action>
  static HWY_INLINE void withTerms(const void* values, const void* factors, const Action& action) {
    if constexpr (adds && std::is_floating_point_v<T>) {
      if (factors != nullptr)
        return action(Terms<true>{static_cast<const T*>(values), static_cast<const T*>(factors)});
    }
    action(Terms<false>{static_cast<const T*>(values), nullptr});
  }

  static void condense(void* totals, const void* values, const void* factors, int64_t count) {
    withTerms(values, factors,
              [&](const auto& terms) HWY_ATTR { terms.condense(static_cast<T*>(totals), count); });
  }

  static void acrossRows(void* out, const void* values, const void* factors, int64_t rows, int64_t width,
                         bool spreads) {
    T* const totals = static_cast<T*>(out);
    withTerms(values, factors, [&](const auto& terms) HWY_ATTR { terms.acrossRows(totals, rows, width); });
    // From the last row and the end of each, so a vector may overhang, as far as the totals still to be read.
    for (int64_t row = spreads ? rows : 0; row-- > 0;) {
      const T total = totals[row];
      int64_t end = (row + 1) * width;
      for (; end > row * width && end - span >= row; end -= span)
        hn::StoreU(hn::Set(tag, total), tag, totals + end - span);
      for (; end > row * width; --end) totals[end - 1] = total;
    }
  }

  /// By halves and then doubles, which keeps the loops long however narrow the rows are.
  static void acrossColumns(void* out, const void* values, int64_t rows, int64_t width) {
    T* const totals = static_cast<T*>(out);
    const T* from = static_cast<const T*>(values);
    std::copy_n(from, (rows + 1) / 2 * width, totals);
    for (int64_t left = rows; left > 1; left -= left / 2, from = totals)
      into(totals, from + ((left + 1) / 2 * width), left / 2 * width);
    for (int64_t done = 1; done < rows; done *= 2)
      std::copy_n(totals, std::min(done, rows - done) * width, totals + (done * width));
  }

  static constexpr Reducer reducer{accumulate, acrossRows, acrossColumns, condense};
};

Reducer reducer(Prim combine, DType type) {
  return visitComputeType(type, [&]<class T>(T) {
    if (combine == Prim::add) return Reduction<T, primitives::add<T>>::reducer;
    return combine == Prim::maximum ? Reduction<T, primitives::maximum<T>>::reducer
                                    : Reduction<T, primitives::minimum<T>>::reducer;
  });
}

template <class T, class From, Formula<T> combine, bool multiplies>
struct Columns {
  /// As a tree, from `row` on.
  template <int rows>
  static HWY_INLINE T total(const From* x, int64_t pitch, const T* factors, int row = 0) {
    if constexpr (rows == 1) {
      return multiplies ? convert<T>(x[row * pitch]) * factors[row] : convert<T>(x[row * pitch]);
    } else {
      return combine(total<rows / 2>(x, pitch, factors, row),
                     total<rows / 2>(x, pitch, factors, row + (rows / 2)), T{});
    }
  }

  template <int step>
  static HWY_INLINE int64_t add(T* totals, Rows values, Rows factors, int64_t row, int64_t rows,
                                int64_t width) {
    for (; row + step <= rows; row += step) {
      const From* const x = static_cast<const From*>(values.first) + (row * values.pitch);
      T scales[step] = {};
      for (int i = 0; multiplies && i < step; ++i)
        scales[i] = convert<T>(static_cast<const From*>(factors.first)[(row + i) * factors.pitch]);
#pragma GCC ivdep
      for (int64_t i = 0; i < width; ++i)
        totals[i] = combine(totals[i], total<step>(x + i, values.pitch, scales), T{});
    }
    return row;
  }

  static void descend(void* totals, Rows values, Rows factors, int64_t rows, int64_t width) {
    const int64_t done = add<4>(static_cast<T*>(totals), values, factors, 0, rows, width);
    add<1>(static_cast<T*>(totals), values, factors, done, rows, width);
  }
};

/// The shared formulas, without the `||` that keeps a tree of them from being vectorised.
template <class T, bool largest>
HWY_INLINE T extreme(T a, T b, T /*unused*/) {
  const bool wins = largest ? a > b : a < b;
  const T number = wins ? a : b;
  return std::isnan(a) ? a : number;
}

template <class T, class From>
Descent descentOf(Prim combine, bool multiplies) {
  if (multiplies) return Columns<T, From, primitives::add<T>, true>::descend;
  if (combine == Prim::add) return Columns<T, From, primitives::add<T>, false>::descend;
  return combine == Prim::maximum ? Columns<T, From, extreme<T, true>, false>::descend
                                  : Columns<T, From, extreme<T, false>, false>::descend;
}

Descent descent(Prim combine, DType dtype, bool multiplies) {
  if (dtype == DType::bf16) return descentOf<float, BFloat16>(combine, multiplies);
  return (dtype == DType::f32 ? descentOf<float, float> : descentOf<double, double>)(combine, multiplies);
}

const Primitives* table() {
  static constexpr Primitives all{formula, pair,    conversion,    reducer,  descent,
                                  gather,  scatter, transposition, enumerate};
  return &all;
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(table);
const Primitives& tilePrimitives() { return *HWY_DYNAMIC_DISPATCH(table)(); }

}  // namespace trestle::cpu
#endif
