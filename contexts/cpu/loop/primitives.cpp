// Plain loops over the shared formulas, which the compiler vectorises for each of Highway's targets.
#include "contexts/cpu/loop/primitives.h"

#include "contexts/cpu/loop/vector_libm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/loop/primitives.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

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

Compute formula(Prim prim, DType type) {
  if (type == DType::f32) {
    switch (prim) {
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

Compute pair(Pair pair) {
  switch (pair) {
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
  using Flag = hwy::UnsignedFromSize<sizeof(From)>;
  const auto* from = static_cast<const From*>(arguments[0].data);
  Flag large = 0;
  for (int64_t i = 0; i < (arguments[0].step == 0 ? 1 : count); ++i)
    large |= std::abs(from[i]) < From{0x1p31} ? 0 : ~Flag{0};
  (large != 0 ? sweep<To, From, convert<To, From>, 0>
              : sweep<To, From, throughI32<To, From>, 0>)(out, arguments, count);
}

Compute conversion(DType from, DType to) {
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
  static HWY_INLINE void into(T* totals, const T* values, int64_t count) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) totals[i] = combine(totals[i], values[i], T{});
  }

  static void accumulate(void* totals, const void* values, int64_t count) {
    into(static_cast<T*>(totals), static_cast<const T*>(values), count);
  }

  static HWY_INLINE T fold(const T* values, int64_t count) {
    T total = values[0];
    int64_t done = 1;
    if (count >= blockLength) {
      T totals[blockLength];
      std::copy_n(values, blockLength, totals);
      for (done = blockLength; done + blockLength <= count; done += blockLength)
        into(totals, values + done, blockLength);
      TRESTLE_UNROLL
      for (int64_t half = blockLength / 2; half > 0; half /= 2) into(totals, totals + half, half);
      total = totals[0];
    }
    for (; done < count; ++done) total = combine(total, values[done], T{});
    return total;
  }

  static void acrossRows(void* out, const void* values, int64_t rows, int64_t width) {
    for (int64_t start = 0; start < rows * width; start += width)
      std::fill_n(static_cast<T*>(out) + start, width, fold(static_cast<const T*>(values) + start, width));
  }

  static void acrossColumns(void* out, const void* values, int64_t rows, int64_t width) {
    T* const totals = static_cast<T*>(out);
    std::copy_n(static_cast<const T*>(values), width, totals);
    for (int64_t row = 1; row < rows; ++row)
      into(totals, static_cast<const T*>(values) + (row * width), width);
    for (int64_t row = 1; row < rows; ++row) std::copy_n(totals, width, totals + (row * width));
  }

  static constexpr Reducer reducer{accumulate, acrossRows, acrossColumns};
};

Reducer reducer(Prim combine, DType type) {
  return visitComputeType(type, [&]<class T>(T) {
    if (combine == Prim::add) return Reduction<T, primitives::add<T>>::reducer;
    return combine == Prim::maximum ? Reduction<T, primitives::maximum<T>>::reducer
                                    : Reduction<T, primitives::minimum<T>>::reducer;
  });
}

template <class T>
void gatherRuns(void* to, const void* from, const Runs& runs, int64_t count) {
  const int64_t stride = runs.stride;
  T* tile = static_cast<T*>(to);
  for (const int64_t* start = runs.starts.data(); count > 0; ++start) {
    const int64_t length = std::min(runs.length, count);
    const T* run = static_cast<const T*>(from) + *start;
    if (stride == 0) {
      std::fill_n(tile, length, *run);
    } else if (stride == 1) {
      std::memcpy(tile, run, length * sizeof(T));
    } else if (stride == 2) {
      // With a stride that it knows, the compiler shuffles whole vectors.
#pragma GCC ivdep
      for (int64_t i = 0; i < length; ++i) tile[i] = run[i * 2];
    } else {
      for (int64_t i = 0; i < length; ++i) tile[i] = run[i * stride];
    }
    tile += length;
    count -= length;
  }
}

template <class T>
void scatterRuns(void* to, const void* from, const Runs& runs, int64_t count) {
  const int64_t stride = runs.stride;
  const T* tile = static_cast<const T*>(from);
  for (const int64_t* start = runs.starts.data(); count > 0; ++start) {
    const int64_t length = std::min(runs.length, count);
    T* run = static_cast<T*>(to) + *start;
    if (stride == 0) {
      *run = *tile;
    } else if (stride == 1) {
      std::memcpy(run, tile, length * sizeof(T));
    } else {
      for (int64_t i = 0; i < length; ++i) run[i * stride] = tile[i];
    }
    tile += length;
    count -= length;
  }
}

Move gather(DType dtype) {
  return visit(dtype, []<class T>(T) -> Move { return gatherRuns<hwy::UnsignedFromSize<sizeof(T)>>; });
}

Move scatter(DType dtype) {
  return visit(dtype, []<class T>(T) -> Move { return scatterRuns<hwy::UnsignedFromSize<sizeof(T)>>; });
}

const Primitives* table() {
  static constexpr Primitives all{formula, pair, conversion, reducer, gather, scatter};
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
