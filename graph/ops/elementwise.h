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
Tensor cast(const Tensor& x, DType dtype);
bool isCast(const Node& node);
/// Casts an operand of a matrix product to the site's reduced precision, if it has one.
Tensor castForProduct(const Tensor& x);
Tensor broadcastTo(const Tensor& x, const Dims& shape);
/// The same values as a new node. Other maps that change nothing return their input.
Tensor copy(const Tensor& x);
/// The body of a copy from `dtype`.
Attrs copyAttrs(DType dtype);

Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, double b);

}  // namespace trestle
