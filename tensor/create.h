// Making tensors. They go on the current engine, which is `cpu` unless an EngineScope says otherwise.
#pragma once

#include <iosfwd>

#include "graph/ops/elementwise.h"
#include "tensor/array.h"

namespace trestle {

/// While it lives, this thread makes its tensors on this engine, and casts the f32 operands of matrix
/// products and convolutions to `productType`. An op always runs where its operands are.
class EngineScope : SiteScope {
 public:
  explicit EngineScope(const std::string& engine, DType productType = DType::f32);
};

/// The elements are unset.
Tensor empty(const Dims& shape, DType dtype = DType::f32);
Tensor zeros(const Dims& shape, DType dtype = DType::f32);
Tensor ones(const Dims& shape, DType dtype = DType::f32);
/// Without a dtype: f32, i64 or bool, as the value is.
Tensor full(const Dims& shape, const Term& value, std::optional<DType> dtype = {});
/// These go on the engine of x.
Tensor zerosLike(const Tensor& x);
Tensor onesLike(const Tensor& x);
Tensor fullLike(const Tensor& x, const Term& value);
/// Up to, but not including, `stop`. Without a dtype: i64 if all three numbers are integers, and otherwise
/// f32.
Tensor arange(const Term& start, const Term& stop, const Term& step = 1, std::optional<DType> dtype = {});
inline Tensor arange(const Term& stop) { return arange(0, stop); }

Tensor tensor(const Array& values);
/// Copies row-major values. One size may be -1.
Tensor tensor(DType dtype, const void* values, int64_t count, const Dims& shape);
template <class T>
Tensor tensor(const std::vector<T>& values, const Dims& shape = {-1}) {
  if constexpr (std::is_same_v<T, bool>) {
    return tensor(DType::boolean, std::vector<uint8_t>(values.begin(), values.end()).data(),
                  std::ssize(values), shape);
  } else {
    return tensor(dtypeOf<T>(), values.data(), std::ssize(values), shape);
  }
}
template <class T>
Tensor tensor(std::initializer_list<T> values, const Dims& shape = {-1}) {
  return tensor(dtypeOf<T>(), values.begin(), std::ssize(values), shape);
}
Array toArray(const Tensor& x);

/// Uses memory of the current engine where it lies, row-major unless there are strides. The memory must
/// outlive the tensor and its views; they keep `owner` until then.
Tensor wrap(DType dtype, void* data, const Dims& shape, std::optional<Dims> strides = {},
            std::shared_ptr<void> owner = {});
template <class T>
Tensor wrap(T* data, const Dims& shape, std::optional<Dims> strides = {}, std::shared_ptr<void> owner = {}) {
  return wrap(dtypeOf<T>(), data, shape, strides, std::move(owner));
}

/// Row-major with no gaps: x itself if it is so already.
Tensor contiguous(const Tensor& x);

/// As NumPy prints it, with the middle of a large one left out, and then its type and engine.
std::string toString(const Tensor& x);
std::ostream& operator<<(std::ostream& stream, const Tensor& x);

/// A seeded source of tensors, on the engine that was current when it was made. Every engine draws the same
/// numbers, and a compiled function draws new ones at each call. Copies share their place in the sequence.
class Random {
 public:
  explicit Random(uint64_t seed);

  /// From 0 up to, but not including, 1.
  Tensor uniform(const Dims& shape, DType dtype = DType::f32) const;
  Tensor normal(const Dims& shape, DType dtype = DType::f32) const;
  /// i64, up to but not including `high`.
  Tensor integers(int64_t low, int64_t high, const Dims& shape) const;
  /// 0 to count - 1, shuffled.
  Tensor permutation(int64_t count) const;

 private:
  Tensor draw(const Op& op, const Attrs& attrs) const;

  Tensor seed_;
  Tensor draws_;
};

}  // namespace trestle
