// Transcendental functions over every float. Highway's own hold only on part of the range.
#if defined(TRESTLE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRESTLE_CPU_MATH_INL_H
#undef TRESTLE_CPU_MATH_INL_H
#else
#define TRESTLE_CPU_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <numbers>

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE::math {

/// `y` where the logarithm's argument `x` is positive and finite.
HWY_INLINE Vector finishLog(Vector x, Vector y) {
  const Vector special = hn::IfThenElse(hn::Eq(x, splat(0)), splat(-INFINITY), splat(NAN));
  return hn::IfThenElse(hn::Gt(x, splat(0)), hn::IfThenElse(hn::IsInf(x), x, y), special);
}

HWY_INLINE Vector log(Vector x) { return finishLog(x, hn::Log(floats, x)); }
HWY_INLINE Vector log1p(Vector x) { return finishLog(hn::Add(x, splat(1)), hn::Log1p(floats, x)); }

/// The coefficients start with the constant one.
template <class... Floats>
HWY_INLINE Vector polynomial([[maybe_unused]] Vector x, float first, Floats... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

/// A NaN stays one.
HWY_INLINE Vector atMost(Vector x, float limit) {
  return hn::IfThenElse(hn::Gt(x, splat(limit)), splat(limit), x);
}

/// x = n ln 2 + r, where r is small enough for Taylor's series.
struct Octaves {
  /// Adding this rounds to an integer, and leaves the biased exponent n + 127 in the lowest bits.
  static constexpr float rounder = 0x1.8p23F + 127;

  explicit HWY_INLINE Octaves(Vector x)
      : shifted(hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(rounder))),
        n(hn::Sub(shifted, splat(rounder))) {
    constexpr float coarseLn2 = 0.6875F + 0x1.7p-8F;
    constexpr auto restOfLn2 = static_cast<float>(std::numbers::ln2 - coarseLn2);
    r = hn::NegMulAdd(n, splat(restOfLn2), hn::NegMulAdd(n, splat(coarseLn2), x));
  }

  /// 2^n from its shifted form, if that is a normal float.
  static HWY_INLINE Vector powerOf(Vector shifted) {
    constexpr hn::RebindToSigned<hn::ScalableTag<float>> integers;
    return hn::BitCast(floats, hn::ShiftLeft<23>(hn::BitCast(integers, shifted)));
  }
  /// (e^r - 1) / r.
  HWY_INLINE Vector series() const {
    return polynomial(r, 1, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
  }

  Vector shifted;
  Vector n;
  Vector r;
};

HWY_INLINE Vector exp(Vector x) {
  const Octaves parts(atMost(x, 100));
  Vector y = hn::MulAdd(parts.r, parts.series(), splat(1));
#if HWY_TARGET == HWY_AVX3
  y.raw = _mm512_maskz_scalef_ps(hn::Not(hn::Lt(x, splat(-104))).raw, y.raw, parts.n.raw);
  return y;
#else
  // In two halves, each of which is a normal float.
  const Vector half = hn::MulAdd(parts.n, splat(0.5F), splat(Octaves::rounder));
  const Vector rest = hn::Sub(parts.shifted, hn::Sub(half, splat(Octaves::rounder)));
  y = hn::Mul(hn::Mul(y, Octaves::powerOf(half)), Octaves::powerOf(rest));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-104)), y);
#endif
}

/// For x from -87 to 88.
HWY_INLINE Vector boundedExpm1(Vector x) {
  const Octaves parts(x);
  const Vector power = Octaves::powerOf(parts.shifted);
  return hn::MulAdd(hn::Mul(power, parts.r), parts.series(), hn::Sub(power, splat(1)));
}

HWY_INLINE Vector expm1(Vector x) {
  const Vector y = hn::CopySign(boundedExpm1(hn::Max(x, splat(-20))), x);
  const auto isBounded = hn::Lt(x, splat(88));
  return hn::AllTrue(floats, isBounded) ? y : hn::IfThenElse(isBounded, y, exp(x));
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector grown = boundedExpm1(atMost(hn::Abs(hn::Add(x, x)), 20));
  return hn::CopySignToAbs(hn::Div(grown, hn::Add(grown, splat(2))), x);
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector exponent = hn::Neg(atMost(x, 20));
  const Vector y = hn::Div(splat(1), hn::Add(splat(2), boundedExpm1(exponent)));
  return hn::IfThenZeroElse(hn::Gt(exponent, splat(88)), y);
}

/// Taylor's series near 0, where the error must be relative; elsewhere Abramowitz and Stegun's 7.1.26.
HWY_INLINE Vector erf(Vector x) {
  const Vector square = hn::Mul(x, x);
  const Vector series =
      polynomial(square, 1, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320, 1.0F / 9360);
  const Vector near = hn::Mul(hn::Mul(x, splat(2 * std::numbers::inv_sqrtpi_v<float>)), series);
  const Vector t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F), splat(1)));
  const Vector tail =
      polynomial(t, 0, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
  const Vector far = hn::CopySign(hn::NegMulAdd(tail, exp(hn::Neg(square)), splat(1)), x);
  return hn::IfThenElse(hn::Lt(square, splat(0.4F)), near, far);
}

/// x times the normal distribution up to x, to 4e-7 of max(|x|, 1), and from -4 up to a thousandth of itself.
/// The polynomial is a minimax fit of the logarithm of that distribution's tail.
HWY_INLINE Vector gelu(Vector x) {
  const Vector size = hn::Min(hn::Abs(x), splat(12));
  const Octaves parts(polynomial(size, -std::numbers::ln2_v<float>, -0.7979003F, -0.31815574F, -0.03682198F,
                                 0.0054870504F, -0.0005045713F, 2.0486068e-5F));
  const Vector tail = hn::MulAdd(parts.r, parts.series(), splat(1));
  return hn::NegMulAdd(hn::Mul(size, Octaves::powerOf(parts.shifted)), tail, rectify(x));
}

/// `y`, except that lanes where the angle is too large for Highway's range reduction get `exact`.
HWY_INLINE Vector finishAngle(Vector x, Vector y, float (*exact)(float)) {
  const auto small = hn::Lt(hn::Abs(x), splat(39000));
  if (hn::AllTrue(floats, small)) return y;
  float values[lanes];
  store(x, values);
  for (float& value : values) value = exact(value);
  return hn::IfThenElse(small, y, load(values));
}

HWY_INLINE Vector sin(Vector x) { return finishAngle(x, hn::Sin(floats, x), sinf); }
HWY_INLINE Vector cos(Vector x) { return finishAngle(x, hn::Cos(floats, x), cosf); }

}  // namespace trestle::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif
