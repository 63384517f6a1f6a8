#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "graph/dtype.h"

namespace trestle {

/// Row-major values in host memory: what files hold, and what goes into and comes out of a model.
class Array {
 public:
  Array() : Array(DType::f32, {0}) {}
  /// Zeros.
  Array(DType dtype, const Dims& shape);
  template <class T>
  Array(const Dims& shape, const std::vector<T>& values) : Array(dtypeOf<T>(), shape) {
    assign(std::as_bytes(std::span(values)));
  }

  /// The bytes are as many as the type needs.
  Array(const TensorType& type, std::vector<std::byte> bytes);

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Dims& shape() const { return type_.shape; }
  int64_t count() const { return type_.shape.count(); }

  std::span<std::byte> bytes() { return bytes_; }
  std::span<const std::byte> bytes() const { return bytes_; }
  /// Throws unless T is the element type.
  template <class T>
  std::span<T> values() {
    expect(dtypeOf<T>());
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }
  template <class T>
  std::span<const T> values() const {
    expect(dtypeOf<T>());
    return {reinterpret_cast<const T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }
  /// A copy of the values, converted to T.
  template <class T = float>
  std::vector<T> toVector() const {
    if (isEncoded(dtype())) return to(computeType(dtype())).toVector<T>();
    std::vector<T> result(count());
    copyStrided({count()}, dtypeOf<T>(), result.data(), {1}, dtype(), bytes_.data(), {1});
    return result;
  }

  Array to(DType dtype) const;
  /// The same values under another shape with as many elements.
  void reshape(const Dims& shape);

 private:
  void assign(std::span<const std::byte> bytes);
  void expect(DType dtype) const;

  TensorType type_;
  std::vector<std::byte> bytes_;
};

}  // namespace trestle
