#include "graph/ops/math.h"

#include <numbers>

#include "graph/error.h"

namespace trestle {
namespace {

template <Scalar (*function)(Scalar)>
Tensor unary(const Tensor& x, Gives gives = Gives::real) {
  return elementwise([](const Scalars& x) { return function(x[0]); }, gives, {x});
}

template <Scalar (*function)(Scalar, Scalar)>
Tensor binary(const Term& a, const Term& b, Gives gives = Gives::same) {
  return elementwise([](const Scalars& x) { return function(x[0], x[1]); }, gives, {a, b});
}

template <Scalar (*function)(Scalar, Scalar)>
Mask compare(const Term& a, const Term& b) {
  return Mask(binary<function>(a, b, Gives::truth));
}

template <Scalar (*function)(Scalar, Scalar)>
Mask logical(const Tensor& a, const Term& b) {
  if (a.dtype() != DType::boolean || b.dtype != DType::boolean) {
    throw InputError("&, |, ^ and ~ are for bool, not {}; compare first, or use map",
                     toString(a.dtype() == DType::boolean ? b.dtype : a.dtype()));
  }
  return compare<function>(a, b);
}

template <Scalar (*function)(Scalar)>
Tensor rounded(const Tensor& x) {
  return isFloat(x.dtype()) ? unary<function>(x) : copy(x);
}

Scalar unequal(Scalar a, Scalar b) { return equal(equal(a, b), 0); }
Scalar squared(Scalar x) { return x * x; }
Scalar cubed(Scalar x) { return x * x * x; }
Scalar reciprocal(Scalar x) { return 1 / x; }
Scalar ceiling(Scalar x) { return -floor(-x); }
Scalar signOf(Scalar x) {
  if (!isFloat(x.type())) return (x > 0) - (x < 0);
  return select(x > 0, 1, select(x < 0, -1, select(x <= 0, 0, NAN)));
}
Scalar rectified(Scalar x) { return isFloat(x.type()) ? relu(x) : maximum(x, 0); }
Scalar cotangent(Scalar x) { return 1 / tan(x); }

/// Written so that the gradient is right at 0 too.
Scalar arcCotangent(Scalar x) {
  const Scalar isSmall = abs(x) < 1;
  const Scalar angle = atan(select(isSmall, x, 1 / select(isSmall, 1, x)));
  return select(isSmall, select(1 / x < 0, -std::numbers::pi / 2 - angle, std::numbers::pi / 2 - angle),
                angle);
}

/// By squaring. Past 63 only a base of 0, 1 or -1 does not overflow, and there the lowest bit decides.
Scalar power(Scalar base, Scalar exponent) {
  if (isFloat(base.type())) return pow(base, exponent);
  const Scalar bits = select(exponent < 0, exponent & 1, minimum(exponent, 62 + (exponent & 1)));
  Scalar result = select(exponent < 0, equal(abs(base), 1), 1);
  for (int bit = 1; bit < 64; bit *= 2, base = base * base) result = result * select(bits & bit, base, 1);
  return result;
}

}  // namespace

Mask Mask::any(const Axes& axes) const { return sum(axes) > 0; }
Mask Mask::all(const Axes& axes) const { return ~(~*this).any(axes); }

Mask operator==(const Term& a, const Term& b) { return compare<equal>(a, b); }
Mask operator!=(const Term& a, const Term& b) { return compare<unequal>(a, b); }
Mask operator<(const Term& a, const Term& b) { return compare<(operator<)>(a, b); }
Mask operator<=(const Term& a, const Term& b) { return compare<(operator<=)>(a, b); }
Mask operator>(const Term& a, const Term& b) { return b < a; }
Mask operator>=(const Term& a, const Term& b) { return b <= a; }
Mask operator&(const Tensor& a, const Tensor& b) { return logical<(operator&)>(a, b); }
Mask operator|(const Tensor& a, const Tensor& b) { return logical<(operator|)>(a, b); }
Mask operator^(const Tensor& a, const Tensor& b) { return logical<(operator^)>(a, b); }
Mask operator~(const Tensor& x) { return logical<equal>(x, false); }
Mask isNan(const Tensor& x) { return x != x; }  // NOLINT(misc-redundant-expression)

Tensor where(const Tensor& condition, const Term& yes, const Term& no) {
  return elementwise([](const Scalars& x) { return select(x[0], x[1], x[2]); }, Gives::chosen,
                     {condition, yes, no});
}

Tensor maximum(const Term& a, const Term& b) { return binary<maximum>(a, b); }
Tensor minimum(const Term& a, const Term& b) { return binary<minimum>(a, b); }

Tensor clip(const Tensor& x, const Term& low, const Term& high) {
  const auto formula = [](const Scalars& x) {
    const Scalar raised = select(x[0] < x[1], x[1], x[0]);
    return select(raised > x[2], x[2], raised);
  };
  return elementwise(formula, Gives::same, {x, low, high});
}

Tensor pow(const Term& base, const Term& exponent) {
  if (base.tensor != nullptr && exponent.tensor == nullptr && isFloat(base.dtype)) {
    const double number = exponent.number.real;
    if (number == 2) return square(*base.tensor);
    if (number == 3) return cube(*base.tensor);
    if (number == 0.5) return sqrt(*base.tensor);
    if (number == -1) return unary<reciprocal>(*base.tensor);
  }
  return binary<power>(base, exponent);
}

Tensor square(const Tensor& x) { return unary<squared>(x, Gives::same); }
Tensor cube(const Tensor& x) { return unary<cubed>(x, Gives::same); }
Tensor abs(const Tensor& x) { return unary<abs>(x, Gives::same); }
Tensor sign(const Tensor& x) { return unary<signOf>(x, Gives::same); }
Tensor relu(const Tensor& x) { return unary<rectified>(x, Gives::same); }
Tensor floor(const Tensor& x) { return rounded<floor>(x); }
Tensor ceil(const Tensor& x) { return rounded<ceiling>(x); }
Tensor round(const Tensor& x) { return rounded<round>(x); }

Tensor sqrt(const Tensor& x) { return unary<sqrt>(x); }
Tensor cbrt(const Tensor& x) { return unary<cbrt>(x); }
Tensor exp(const Tensor& x) { return unary<exp>(x); }
Tensor expm1(const Tensor& x) { return unary<expm1>(x); }
Tensor log(const Tensor& x) { return unary<log>(x); }
Tensor log1p(const Tensor& x) { return unary<log1p>(x); }
Tensor log2(const Tensor& x) { return unary<log2>(x); }
Tensor log10(const Tensor& x) { return unary<log10>(x); }
Tensor sin(const Tensor& x) { return unary<sin>(x); }
Tensor cos(const Tensor& x) { return unary<cos>(x); }
Tensor tan(const Tensor& x) { return unary<tan>(x); }
Tensor cot(const Tensor& x) { return unary<cotangent>(x); }
Tensor asin(const Tensor& x) { return unary<asin>(x); }
Tensor acos(const Tensor& x) { return unary<acos>(x); }
Tensor atan(const Tensor& x) { return unary<atan>(x); }
Tensor acot(const Tensor& x) { return unary<arcCotangent>(x); }
Tensor tanh(const Tensor& x) { return unary<tanh>(x); }
Tensor sigmoid(const Tensor& x) { return unary<sigmoid>(x); }
Tensor erf(const Tensor& x) { return unary<erf>(x); }

}  // namespace trestle
