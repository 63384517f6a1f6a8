// The primitives that move elements between tensors and tiles.
#if defined(TRESTLE_CPU_MOVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRESTLE_CPU_MOVES_INL_H
#undef TRESTLE_CPU_MOVES_INL_H
#else
#define TRESTLE_CPU_MOVES_INL_H
#endif

#include "contexts/cpu/loop/primitives.h"
#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {

/// A call to memcpy takes longer than a few vectors do. Returns whether the runs are so short.
template <bool gathers, class T>
HWY_INLINE bool moveShortRuns(void* to, const void* from, const Runs& runs, int64_t count) {
  constexpr int64_t words = sizeof(T) / 4;
  const int64_t length = runs.length * words;
  if (words == 0 || runs.stride != 1 || length > 16 * lanes || count % runs.length != 0) return false;
  const auto moveAll = [&](int64_t vectors) HWY_ATTR {
    const int64_t* start = runs.starts.data();
    for (int64_t done = 0; done < count * words; done += length, ++start) {
      const float* source = static_cast<const float*>(from) + (gathers ? *start * words : done);
      float* target = static_cast<float*>(to) + (gathers ? done : *start * words);
      for (int64_t i = 0; i < vectors * lanes; i += lanes)
        store(load(source + i, length - i), target + i, length - i);
    }
  };
  length <= lanes ? moveAll(1) : moveAll((length + lanes - 1) / lanes);
  return true;
}

/// How many elements ahead loadAlternate and storeAlternate fetch.
[[maybe_unused]] constexpr int64_t alternateLead = 1024;

/// Loads every second element, as far as whole vectors can, and returns how many that was.
template <class T>
HWY_INLINE int64_t loadAlternate([[maybe_unused]] T* to, [[maybe_unused]] const T* from,
                                 [[maybe_unused]] int64_t count) {
  int64_t done = 0;
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(T) == 4) {
    for (const auto* x = reinterpret_cast<const float*>(from); done + lanes <= count;
         done += lanes, x += 2 * lanes) {
      __builtin_prefetch(x + alternateLead);
      __builtin_prefetch(x + alternateLead + lanes);
      store(hn::ConcatEven(floats, load(x + lanes, lanes - 1), load(x)), reinterpret_cast<float*>(to) + done);
    }
  }
#endif
  return done;
}

template <class T>
void gatherRuns(void* to, const void* from, const Runs& runs, int64_t count) {
  if (moveShortRuns<true, T>(to, from, runs, count)) return;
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
      for (int64_t i = loadAlternate(tile, run, length); i < length; ++i) tile[i] = run[i * 2];
    } else {
#pragma GCC unroll 8
      for (int64_t i = 0; i < length; ++i) tile[i] = run[i * stride];
    }
    tile += length;
    count -= length;
  }
}

/// Stores to every second element, as far as masked vectors can, and returns how many that was.
template <class T>
HWY_INLINE int64_t storeAlternate([[maybe_unused]] T* to, [[maybe_unused]] const T* from,
                                  [[maybe_unused]] int64_t count) {
  int64_t done = 0;
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(T) == 4) {
    for (; done + 8 <= count; done += 8) {
      __builtin_prefetch(to + (2 * done) + alternateLead, 1);
      _mm512_mask_storeu_epi32(
          to + (2 * done), 0x5555,
          hn::PromoteTo(hn::Full512<uint64_t>(), hn::LoadU(hn::Full256<T>(), from + done)).raw);
    }
  }
#endif
  return done;
}

template <class T>
void scatterRuns(void* to, const void* from, const Runs& runs, int64_t count) {
  if (moveShortRuns<false, T>(to, from, runs, count)) return;
  const int64_t stride = runs.stride;
  const T* tile = static_cast<const T*>(from);
  for (const int64_t* start = runs.starts.data(); count > 0; ++start) {
    const int64_t length = std::min(runs.length, count);
    T* run = static_cast<T*>(to) + *start;
    if (start != runs.starts.data() && *start == start[-1]) {
      // Another row of the same totals.
    } else if (stride == 0) {
      *run = *tile;
    } else if (stride == 1) {
      std::memcpy(run, tile, length * sizeof(T));
    } else {
#pragma GCC unroll 8
      for (int64_t i = stride == 2 ? storeAlternate(run, tile, length) : 0; i < length; ++i)
        run[i * stride] = tile[i];
    }
    tile += length;
    count -= length;
  }
}

template <class T>
void transposeRuns(void* to, int64_t pitch, const void* from, int64_t stride, int64_t rows, int64_t count) {
  const auto* source = static_cast<const T*>(from);
  auto* panel = static_cast<T*>(to);
  int64_t i = 0;
  // A panel's rows are whole blocks, so the last square may overhang.
  for (; sizeof(T) == sizeof(float) && i < count; i += lanes) {
    for (int64_t row = 0; row < rows; row += lanes) {
      Vector square[lanes];
      TRESTLE_UNROLL
      for (int64_t j = 0; j < lanes; ++j)
        square[j] =
            load(static_cast<const float*>(from) + (std::min(i + j, count - 1) * stride) + row, rows - row);
      transpose(square);
      TRESTLE_UNROLL
      for (int64_t j = 0; j < lanes; ++j) store(square[j], static_cast<float*>(to) + ((row + j) * pitch) + i);
    }
  }
  for (; i < count; ++i) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row) panel[(row * pitch) + i] = source[(i * stride) + row];
  }
}

inline Transposition transposition(DType dtype) {
  return visit(dtype,
               []<class T>(T) -> Transposition { return transposeRuns<hwy::UnsignedFromSize<sizeof(T)>>; });
}

inline void enumerate(int64_t* to, int64_t first, const Runs& runs) {
  const int64_t length = runs.length;
  const int64_t stride = runs.stride;
  for (const int64_t start : runs.starts) {
    int64_t position = first + start;
    for (int64_t i = 0; i < length; ++i, position += stride) *to++ = position;
  }
}

inline Move gather(DType dtype) {
  return visit(dtype, []<class T>(T) -> Move { return gatherRuns<hwy::UnsignedFromSize<sizeof(T)>>; });
}

inline Move scatter(DType dtype) {
  if (byteSize(dtype, 1) == 1) return scatterRuns<uint8_t>;
  return visit(dtype, []<class T>(T) -> Move { return scatterRuns<hwy::UnsignedFromSize<sizeof(T)>>; });
}

}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
