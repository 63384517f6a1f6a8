#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace trestle {

/// Up to eight 64-bit numbers, one per axis: a shape, strides in elements, or a list of axes.
class Dims {
 public:
  static constexpr int maxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }
  static Dims filled(int rank, int64_t value);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  /// A negative axis counts from the end.
  int64_t& operator[](int64_t axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  int64_t operator[](int64_t axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return values_.data() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  void push_back(int64_t value);
  bool contains(int64_t value) const { return std::find(begin(), end(), value) != end(); }
  /// The entries from `first` up to, but not including, `last`.
  Dims slice(int first, int last) const;
  Dims with(int64_t axis, int64_t value) const;
  /// The product, 1 if empty. Throws InputError past 2^56, so byte counts cannot overflow either.
  int64_t count() const;

  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<int64_t, maxRank> values_{};
  int size_ = 0;
};

/// The divisor is positive.
constexpr int64_t divideUp(int64_t count, int64_t divisor) {
  return (count / divisor) + (count % divisor > 0 ? 1 : 0);
}
constexpr int64_t roundUp(int64_t count, int64_t multiple) { return divideUp(count, multiple) * multiple; }

/// "[32, 784]".
std::string toString(const Dims& dims);
/// "1:28:28", as shapes are written in a model file.
std::string toColonString(const Dims& dims);

/// Without the axes of size 1.
Dims squeeze(const Dims& shape);
/// 0, 1, ..., rank - 1.
Dims allAxes(int rank);
/// Row-major strides.
Dims denseStrides(const Dims& shape);
/// Gapless strides with the axes laid out as in `order`, outermost first: {0, 2, 3, 1} is channels-last.
Dims denseStrides(const Dims& shape, const Dims& order);
/// The axes from the largest stride to the smallest. Axes of size 1 and broadcast axes keep their place.
Dims axisOrder(const Dims& shape, const Dims& strides);
/// Whether two sets of strides address the same elements; the stride of a size-1 axis means nothing.
bool sameLayout(const Dims& shape, const Dims& a, const Dims& b);

/// How many elements lie from the lowest address that a layout reaches to the highest, both included.
int64_t extent(const Dims& shape, const Dims& strides);

/// NumPy's rule: align on the right, and stretch axes of size 1.
Dims broadcastShapes(const Dims& a, const Dims& b);
/// Strides that read a tensor as if it had the shape `to`: 0 on every stretched or size-1 axis.
Dims broadcastStrides(const Dims& shape, const Dims& strides, const Dims& to);

/// Steps `index` to the next element of `shape` in row-major order; false after the last.
bool advance(Dims& index, const Dims& shape);
int64_t dot(const Dims& index, const Dims& strides);

}  // namespace trestle
