// Vector helpers, compiled once for each of Highway's targets.
#if defined(TRESTLE_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRESTLE_CPU_VECTOR_INL_H
#undef TRESTLE_CPU_VECTOR_INL_H
#else
#define TRESTLE_CPU_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>

/// Before a loop of a fixed, small length whose arrays must live in registers.
#define TRESTLE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> floats;
using Vector = hn::Vec<hn::ScalableTag<float>>;
constexpr int64_t lanes = hn::MaxLanes(floats);

HWY_INLINE Vector splat(float value) { return hn::Set(floats, value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(floats, from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, floats, to); }

/// These two touch only the first `count` elements, or a whole vector if that is less. Other lanes load as 0.
HWY_INLINE Vector load(const float* from, int64_t count) {
  if (lanes == 1 || count >= lanes) return load(from);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return hn::MaskedLoad(hn::FirstN(floats, count), floats, from);
#else
  float part[lanes] = {};
  std::memcpy(part, from, count * sizeof(float));
  return load(part);
#endif
}

HWY_INLINE void store(Vector value, float* to, int64_t count) {
  if (lanes == 1 || count >= lanes) {
    store(value, to);
    return;
  }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  hn::BlendedStore(value, hn::FirstN(floats, count), floats, to);
#else
  float part[lanes];
  store(value, part);
  std::memcpy(to, part, count * sizeof(float));
#endif
}

/// Likewise, a byte to each 32-bit lane.
HWY_INLINE auto loadBytes(const uint8_t* from, int64_t count = lanes) {
  constexpr hn::RebindToSigned<hn::ScalableTag<float>> wide;
  constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> narrow;
  if (count >= lanes) return hn::PromoteTo(wide, hn::LoadU(narrow, from));
  uint8_t part[lanes] = {};
  std::copy_n(from, count, part);
  return hn::PromoteTo(wide, hn::LoadU(narrow, part));
}

/// Each round sends even lanes to the first half of the vectors and odd lanes to the second.
HWY_INLINE void transpose([[maybe_unused]] Vector (&rows)[lanes]) {
#if HWY_TARGET != HWY_SCALAR
  TRESTLE_UNROLL
  for (int64_t round = 1; round < lanes; round *= 2) {
    Vector next[lanes];
    TRESTLE_UNROLL
    for (int64_t i = 0; i < lanes / 2; ++i) {
      next[i] = hn::ConcatEven(floats, rows[(2 * i) + 1], rows[2 * i]);
      next[i + (lanes / 2)] = hn::ConcatOdd(floats, rows[(2 * i) + 1], rows[2 * i]);
    }
    TRESTLE_UNROLL
    for (int64_t i = 0; i < lanes; ++i) rows[i] = next[i];
  }
#endif
}

/// A NaN stays one, which Max does not promise.
HWY_INLINE Vector rectify(Vector x) { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(floats)), x); }

}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
