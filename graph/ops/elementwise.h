// Element-wise ops. All are the core op `map` with some formula.
#pragma once

#include <utility>

#include "graph/op.h"
#include "graph/scalar.h"

namespace trestle {

/// Core. Inputs broadcast to the output's shape; attribute `body` is an Expr with one result.
extern const Op mapOp;

using Formula = std::function<Scalar(const Scalars&)>;

/// Applies `formula` to the inputs at each element of `type.shape`.
Tensor mapAll(const TensorType& type, const Tensors& inputs, const Formula& formula);
/// The shape that the tensors broadcast to, and the dtype that they promote to.
TensorType commonType(const Tensors& tensors);

/// mapAll with a parameter for each tensor: mapAs(type, [](Scalar a, Scalar b) { ... }, x, y).
template <class F, class... T>
Tensor mapAs(const TensorType& type, const F& formula, const T&... inputs) {
  return mapAll(type, {inputs...}, [&](const Scalars& values) {
    return [&]<size_t... i>(std::index_sequence<i...>) {
      return formula(values[i]...);
    }(std::index_sequence_for<T...>{});
  });
}

template <class F, class... T>
Tensor map(const F& formula, const T&... inputs) {
  return mapAs(commonType({inputs...}), formula, inputs...);
}

Tensor full(const TensorType& type, double value);
/// x itself if it has that dtype.
Tensor cast(const Tensor& x, DType dtype);
bool isCast(const Node& node);
/// Casts an operand of a matrix product to the site's reduced precision, if it has one.
Tensor castForProduct(const Tensor& x);
Tensor broadcastTo(const Tensor& x, const Dims& shape);
/// The same values as a new node, or in new memory. Other recorded maps that change nothing return their
/// input.
Tensor copy(const Tensor& x);
/// The body of a copy from `dtype`.
Attrs copyAttrs(DType dtype);

/// A parameter that is a tensor or a number. As in PyTorch, a number leaves a tensor's dtype as it is, unless
/// it is of a higher kind. It refers to the tensor, so it must not be kept.
class Term {
 public:
  // NOLINTBEGIN(*-explicit-*, *-nested-conditional-operator)
  Term(const Tensor& tensor) : tensor(&tensor), dtype(tensor.dtype()) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Term(T value)
      : number{static_cast<double>(value), convert<int64_t>(value)},
        dtype(std::is_same_v<T, bool> ? DType::boolean : (std::is_integral_v<T> ? DType::i64 : DType::f32)) {}
  // NOLINTEND(*-explicit-*, *-nested-conditional-operator)

  const Tensor* tensor = nullptr;
  Number number;
  DType dtype;
};

/// What an element-wise function gives for operands of some dtype.
enum class Gives : uint8_t {
  same,
  real,    ///< The same, but f32 for integers.
  truth,   ///< bool.
  chosen,  ///< The same, leaving out the first operand, which is a condition.
};
/// The formula gets its arguments in one type, and must depend on nothing else: its body is made only once.
Tensor elementwise(Scalar (*formula)(const Scalars&), Gives gives, std::initializer_list<Term> terms);

Tensor operator+(const Term& a, const Term& b);
Tensor operator-(const Term& a, const Term& b);
Tensor operator*(const Term& a, const Term& b);
/// Integers give f32.
Tensor operator/(const Term& a, const Term& b);
Tensor operator-(const Tensor& x);

}  // namespace trestle
