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

HWY_INLINE Vector keepNan(Vector x, Vector y) { return hn::IfThenElse(hn::IsNaN(x), x, y); }

HWY_INLINE Vector exp(Vector x) { return keepNan(x, hn::Exp(floats, hn::Min(x, splat(100)))); }

HWY_INLINE Vector expm1(Vector x) {
  return hn::IfThenElse(hn::Lt(x, splat(20)), hn::Expm1(floats, x), exp(x));
}

/// `y` where the logarithm's argument `x` is positive and finite.
HWY_INLINE Vector finishLog(Vector x, Vector y) {
  const Vector special = hn::IfThenElse(hn::Eq(x, splat(0)), splat(-INFINITY), splat(NAN));
  return hn::IfThenElse(hn::Gt(x, splat(0)), hn::IfThenElse(hn::IsInf(x), x, y), special);
}

HWY_INLINE Vector log(Vector x) { return finishLog(x, hn::Log(floats, x)); }
HWY_INLINE Vector log1p(Vector x) { return finishLog(hn::Add(x, splat(1)), hn::Log1p(floats, x)); }
HWY_INLINE Vector tanh(Vector x) { return keepNan(x, hn::Tanh(floats, x)); }
HWY_INLINE Vector sigmoid(Vector x) { return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x)))); }

/// The coefficients start with the constant one.
template <class... Floats>
HWY_INLINE Vector polynomial([[maybe_unused]] Vector x, float first, Floats... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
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
