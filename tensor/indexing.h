// x[...], as in NumPy, and changing a tensor in place.
#pragma once

#include <span>
#include <variant>

#include "graph/ops/elementwise.h"

namespace trestle {

/// Python's start:stop:step. Slice{} is everything, and Slice{.step = -1} reverses.
struct Slice {
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step = 1;
};
inline constexpr struct NewAxis {
} newAxis;
inline constexpr struct Ellipsis {
} ellipsis;

/// A position, counted from the end if negative; a slice; a tensor of such positions, or of bool; or a
/// marker.
class Index {
 public:
  template <class T>
    requires std::is_integral_v<T> && (!std::is_same_v<T, bool>)
  Index(T position) : value(static_cast<int64_t>(position)) {}  // NOLINT(*-explicit-*)
  // NOLINTBEGIN(*-explicit-*)
  Index(const Slice& slice) : value(slice) {}
  Index(const Tensor& tensor) : value(tensor) {}
  Index(NewAxis marker) : value(marker) {}
  Index(Ellipsis marker) : value(marker) {}
  // NOLINTEND(*-explicit-*)

  std::variant<int64_t, Slice, Tensor, NewAxis, Ellipsis> value;
};

/// What x[...] gives: a view, or a copy if an index is a tensor. Written to on the spot, as in `x[i] = y` or
/// `x[i] += y`, it changes x either way.
class Selection : public Tensor {
 public:
  /// `target` and `indices` are given only for a copy.
  explicit Selection(Tensor selected, Tensor target = {}, std::vector<Index> indices = {})
      : Tensor(std::move(selected)), target_(std::move(target)), indices_(std::move(indices)) {}
  Selection(const Selection&) = default;
  ~Selection() = default;

  // NOLINTBEGIN(*-unconventional-assign-operator, *-c-copy-assignment-signature, *-self-assignment)
  void operator=(const Term& value) &&;
  void operator=(const Selection& value) && { std::move(*this) = Term(value); }
  void operator=(const Tensor& value) && { std::move(*this) = Term(value); }
  /// A named one is an ordinary handle.
  void operator=(const Tensor& other) & {
    Tensor::operator=(other);
    target_ = {};
  }
  // NOLINTEND(*-unconventional-assign-operator, *-c-copy-assignment-signature, *-self-assignment)
  void assign(const Term& value) const&;
  void assign(const Term& value) && { std::move(*this) = value; }
  void operator+=(const Term& y) &&;
  void operator-=(const Term& y) &&;
  void operator*=(const Term& y) &&;
  void operator/=(const Term& y) &&;

 private:
  void writeBack() const;

  Tensor target_;
  std::vector<Index> indices_;
};

/// x[indices], for a list whose length is not known until it runs.
Selection subscript(const Tensor& x, std::span<const Index> indices);
/// `x[indices] = value`, without reading those elements first. Of repeated positions the last wins.
void assign(const Tensor& x, const std::vector<Index>& indices, const Term& value);
/// i64: the row-major positions of the elements that are not 0.
Tensor nonzero(const Tensor& x);

// In place, and so for all that shares the memory.
void operator+=(const Tensor& x, const Term& y);
void operator-=(const Tensor& x, const Term& y);
void operator*=(const Tensor& x, const Term& y);
void operator/=(const Tensor& x, const Term& y);

}  // namespace trestle
