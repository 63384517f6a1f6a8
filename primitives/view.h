// What the primitives read and write: strided views, and buffers that own their elements.
#pragma once

#include <type_traits>
#include <vector>

#include "engine/engine.h"
#include "engine/pool.h"
#include "engine/queue.h"
#include "graph/error.h"

namespace trestle::primitives {

/// The axis counted from the front. Throws if the shape has no such axis.
inline int axisOf(const Dims& shape, int64_t axis) {
  if (axis < -shape.size() || axis >= shape.size())
    throw InputError("the shape {} has no axis {}", toString(shape), axis);
  return static_cast<int>(axis < 0 ? axis + shape.size() : axis);
}

inline Context& engineNamed(const std::string& name) { return Engine::Global().getRegisteredContext(name); }

/// Elements in an engine's memory, which it does not own. Negative axes count from the end.
template <class T, class Pointer = T*>
struct View {
  static_assert(std::is_trivially_copyable_v<T>, "elements are moved as bytes");
  using Element = std::remove_const_t<T>;

  /// The element whose indices are all 0.
  Pointer data{};
  Dims shape;
  /// In elements. They can be zero or negative.
  Dims strides = denseStrides(shape);
  Context* engine = &engineNamed("cpu");

  /// Every `step`th element from `start` up to, but not including, `stop`.
  View slice(int64_t axis, int64_t start, int64_t stop, int64_t step = 1) const {
    axis = axisOf(shape, axis);
    if (start < 0 || start > stop || stop > shape[axis] || step < 1)
      throw InputError("{}:{}:{} is not a range along axis {} of {}", start, stop, step, axis,
                       toString(shape));
    if (start == stop) return {data, shape.with(axis, 0), strides, engine};
    return {data + (start * strides[axis]), shape.with(axis, ((stop - start - 1) / step) + 1),
            strides.with(axis, strides[axis] * std::min(step, stop - start)), engine};
  }
  View flip(int64_t axis) const {
    axis = axisOf(shape, axis);
    const int64_t last = std::max<int64_t>(shape[axis] - 1, 0);
    return {data + (last * strides[axis]), shape, strides.with(axis, -strides[axis]), engine};
  }
  View transpose(int64_t one = -2, int64_t other = -1) const {
    View swapped = *this;
    for (Dims* dims : {&swapped.shape, &swapped.strides})
      std::swap((*dims)[axisOf(shape, one)], (*dims)[axisOf(shape, other)]);
    return swapped;
  }
  /// By NumPy's rule.
  View broadcastTo(const Dims& to) const {
    if (shape != to && broadcastShapes(shape, to) != to)
      throw InputError("the shape {} does not broadcast to {}", toString(shape), toString(to));
    return {data, to, broadcastStrides(shape, strides, to), engine};
  }
};

/// A pointer into the whole numbers, which need no memory.
struct Counter {
  int64_t first = 0;

  constexpr int64_t operator[](int64_t offset) const { return first + offset; }
  constexpr Counter operator+(int64_t offset) const { return {first + offset}; }
};
using Positions = View<const int64_t, Counter>;

/// 0, 1, 2, ... in row-major order: the input for a map that needs to know where it is.
inline Positions positions(Context& engine, const Dims& shape) {
  return {{}, shape, denseStrides(shape), &engine};
}

/// Row-major elements from the engine's pool. It may go as soon as the calls that use it have returned.
template <class T>
class Buffer : public View<T> {
 public:
  /// The elements are left unset.
  Buffer(Context& engine, const Dims& shape)
      : View<T>{nullptr, shape, {}, &engine}, memory_(engine, bytes()) {
    this->data = reinterpret_cast<T*>(memory_.data());
    this->strides = denseStrides(shape);
  }
  Buffer(Context& engine, const Dims& shape, const std::vector<T>& values) : Buffer(engine, shape) {
    if (std::ssize(values) != shape.count())
      throw InputError("{} values do not fit the shape {}", values.size(), toString(shape));
    if constexpr (std::is_same_v<T, bool>) {
      upload(std::vector<uint8_t>(values.begin(), values.end()).data());
    } else {
      upload(values.data());
    }
  }

  /// These two wait for the engine.
  std::vector<T> toVector() const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> values(this->shape.count());
    Queue::of(*this->engine)->download(values.data(), this->data, bytes());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }
  T item() const {
    if (this->shape.count() != 1) throw InputError("item needs one element, not {}", toString(this->shape));
    return toVector()[0];
  }

 private:
  int64_t bytes() const { return Dims{this->shape.count(), sizeof(T)}.count(); }

  void upload(const void* values) const {
    if (bytes() == 0) return;
    Queue& queue = *Queue::of(*this->engine);
    const std::scoped_lock lock(queue.mutex);
    queue.stream->upload(this->data, values, bytes());
  }

  Pooled memory_;
};

}  // namespace trestle::primitives
