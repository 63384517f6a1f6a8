// NumPy's element-wise functions. Operands broadcast, and a Term is a tensor or a number.
#pragma once

#include "graph/ops/elementwise.h"

namespace trestle {

/// A tensor of bool. `if (x > 0)` tests its one element, where a plain Tensor would only say that it exists.
class Mask : public Tensor {
 public:
  explicit Mask(Tensor tensor) : Tensor(std::move(tensor)) {}
  explicit operator bool() const { return item<bool>(); }
  Mask any(const Axes& axes = {}) const;
  Mask all(const Axes& axes = {}) const;
};

Mask operator==(const Term& a, const Term& b);
Mask operator!=(const Term& a, const Term& b);
Mask operator<(const Term& a, const Term& b);
Mask operator<=(const Term& a, const Term& b);
Mask operator>(const Term& a, const Term& b);
Mask operator>=(const Term& a, const Term& b);
/// For bool only.
Mask operator&(const Tensor& a, const Tensor& b);
Mask operator|(const Tensor& a, const Tensor& b);
Mask operator^(const Tensor& a, const Tensor& b);
Mask operator~(const Tensor& x);
Mask isNan(const Tensor& x);

/// `yes` where the condition is not 0.
Tensor where(const Tensor& condition, const Term& yes, const Term& no);
Tensor maximum(const Term& a, const Term& b);
Tensor minimum(const Term& a, const Term& b);
/// The gradient passes at the ends too.
Tensor clip(const Tensor& x, const Term& low, const Term& high);
/// Integers stay integers, and a negative power of one is truncated.
Tensor pow(const Term& base, const Term& exponent);

// These keep the dtype.
Tensor square(const Tensor& x);
Tensor cube(const Tensor& x);
Tensor abs(const Tensor& x);
/// -1, 0 or 1; a NaN stays one.
Tensor sign(const Tensor& x);
Tensor relu(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Ties go to the even neighbour.
Tensor round(const Tensor& x);

// These give f32 for integers.
Tensor sqrt(const Tensor& x);
Tensor cbrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log10(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor cot(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor atan(const Tensor& x);
/// atan(1 / x), so between -pi/2 and pi/2.
Tensor acot(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor erf(const Tensor& x);

// So that map(sin, x) and map(maximum, a, b) still pick the scalar function.
inline Tensor map(Scalar (*formula)(Scalar), const Tensor& x) { return mapAs(commonType({x}), formula, x); }
inline Tensor map(Scalar (*formula)(Scalar, Scalar), const Tensor& a, const Tensor& b) {
  return mapAs(commonType({a, b}), formula, a, b);
}

}  // namespace trestle
