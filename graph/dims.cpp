#include "graph/dims.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "graph/error.h"

namespace trestle {

Dims Dims::filled(int rank, int64_t value) {
  Dims dims;
  for (int axis = 0; axis < rank; ++axis) dims.push_back(value);
  return dims;
}

void Dims::push_back(int64_t value) {
  if (size_ == maxRank) throw InputError("a tensor has at most {} axes", maxRank);
  values_[size_++] = value;
}

Dims Dims::slice(int first, int last) const {
  Dims part;
  for (int axis = first; axis < last; ++axis) part.push_back(values_[axis]);
  return part;
}

Dims Dims::with(int64_t axis, int64_t value) const {
  Dims changed = *this;
  changed[axis] = value;
  return changed;
}

int64_t Dims::count() const {
  constexpr int64_t limit = int64_t{1} << 56;
  if (contains(0)) return 0;
  int64_t product = 1;
  for (const int64_t size : *this) {
    if (size < 0) throw InputError("the shape {} has a negative size", toString(*this));
    if (__builtin_mul_overflow(product, size, &product) || product > limit)
      throw InputError("the shape {} has more than 2^56 elements", toString(*this));
  }
  return product;
}

std::string toString(const Dims& dims) { return fmt::format("[{}]", fmt::join(dims, ", ")); }
std::string toColonString(const Dims& dims) { return fmt::to_string(fmt::join(dims, ":")); }

Dims squeeze(const Dims& shape) {
  Dims kept;
  for (const int64_t size : shape) {
    if (size != 1) kept.push_back(size);
  }
  return kept;
}

Dims allAxes(int rank) {
  Dims axes = Dims::filled(rank, 0);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Dims denseStrides(const Dims& shape) { return denseStrides(shape, allAxes(shape.size())); }

Dims denseStrides(const Dims& shape, const Dims& order) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Dims axisOrder(const Dims& shape, const Dims& strides) {
  Dims places;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != 0) places.push_back(axis);
  }
  Dims sorted = places;
  std::stable_sort(sorted.begin(), sorted.end(),
                   [&](int64_t a, int64_t b) { return std::abs(strides[a]) > std::abs(strides[b]); });
  Dims order = allAxes(shape.size());
  for (int i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

bool sameLayout(const Dims& shape, const Dims& a, const Dims& b) {
  return broadcastStrides(shape, a, shape) == broadcastStrides(shape, b, shape);
}

int64_t extent(const Dims& shape, const Dims& strides) {
  if (shape.contains(0)) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * std::abs(strides[axis]);
  return last + 1;
}

Dims broadcastShapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcastShapes(b, a);
  Dims shape = a;
  for (int axis = -b.size(); axis < 0; ++axis) {
    if (a[axis] == 1) {
      shape[axis] = b[axis];
    } else if (b[axis] != 1 && b[axis] != a[axis]) {
      throw InputError("the shapes {} and {} do not broadcast together", toString(a), toString(b));
    }
  }
  return shape;
}

Dims broadcastStrides(const Dims& shape, const Dims& strides, const Dims& to) {
  Dims result = Dims::filled(to.size(), 0);
  for (int axis = -std::min(shape.size(), to.size()); axis < 0; ++axis) {
    if (shape[axis] != 1) result[axis] = strides[axis];
  }
  return result;
}

bool advance(Dims& index, const Dims& shape) {
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

int64_t dot(const Dims& index, const Dims& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

}  // namespace trestle
