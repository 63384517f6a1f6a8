// Primitives that give positions. Each is a map-reduce that has the positions as one more input.
#pragma once

#include <optional>

#include "primitives/core.h"

namespace trestle::primitives {
namespace detail {

/// A value and its position. The identity has none, and loses to all others.
template <class T>
struct Placed {
  T value;
  int64_t position;
};
constexpr int64_t nowhere = INT64_MAX;

struct Place {
  template <class T>
  constexpr Placed<T> operator()(const T& value, int64_t position) const {
    return {value, position};
  }
};

template <bool largest>
struct Better {
  template <class T>
  constexpr Placed<T> operator()(const Placed<T>& a, const Placed<T>& b) const {
    const bool lacksOne = (a.position | b.position) > nowhere / 2;
    const bool aWins = beats(a.value, b.value);
    const bool bWins = beats(b.value, a.value);
    const bool takesA = lacksOne || aWins == bWins ? a.position < b.position : aWins;
    return takesA ? a : b;
  }

  /// A NaN beats everything, and so ties with another.
  template <class T>
  static constexpr bool beats(const T& a, const T& b) {
    return (largest ? b < a : a < b) || !(a == a);  // NOLINT(misc-redundant-expression)
  }
};

struct Least {
  constexpr int64_t operator()(int64_t a, int64_t b) const { return a < b ? a : b; }
};

/// A number of up to 32 bits above its position, as an integer that is least for the best. Comparing two
/// takes a third of the instructions that Better does.
template <bool largest>
struct Rank {
  template <class T>
  constexpr int64_t operator()(T value, int64_t position) const {
    int32_t key = 0;
    if constexpr (std::is_floating_point_v<T>) {
      const auto bits = std::bit_cast<int32_t>(largest ? 0 - value : 0 + value);  // Neither is ever -0.
      const bool isNumber = value == value;  // NOLINT(misc-redundant-expression)
      key = isNumber ? bits ^ ((bits >> 31) & INT32_MAX) : INT32_MIN;
    } else {
      key = static_cast<int32_t>(value) ^ (std::is_signed_v<T> ? 0 : INT32_MIN) ^ (largest ? -1 : 0);
    }
    return (int64_t{key} << 32) | static_cast<uint32_t>(position);
  }
};

struct PositionOfRank {
  constexpr int64_t operator()(int64_t rank) const { return rank & UINT32_MAX; }
};

template <class Predicate>
struct PositionIf {
  Predicate predicate;
  constexpr int64_t operator()(int64_t position, const auto&... values) const {
    return predicate(values...) ? position : nowhere;
  }
};

inline namespace TRESTLE_PRIMITIVES_VERSION {

template <bool largest>
Buffer<int64_t> argBest(const auto& x, std::optional<int64_t> axis) {
  using T = ElementAt<decltype(x.data)>;
  using Best = Placed<T>;
  const Dims axes = axis ? Dims{axisOf(x.shape, *axis)} : allAxes(x.shape.size());
  Dims searched = Dims::filled(x.shape.size(), 1);
  for (const int64_t each : axes) searched[each] = x.shape[each];
  if (searched.count() == 0)
    throw InputError("{}: {} has nothing to choose from", largest ? "argmax" : "argmin", toString(x.shape));
  const Positions all = positions(*x.engine, searched);
  if constexpr (std::is_arithmetic_v<T> && sizeof(T) <= 4) {
    if (searched.count() <= UINT32_MAX) {
      const Buffer<int64_t> ranks = mapReduceOver(axes, Rank<largest>(), Least(), nowhere, x, all);
      return mapReduceOver({}, PositionOfRank(), Least(), nowhere, ranks);
    }
  }
  const Buffer<Best> best = mapReduceOver(axes, Place(), Better<largest>(), Best{{}, nowhere}, x, all);
  Buffer<int64_t> found(*x.engine, best.shape);
  if (found.shape.count() == 0) return found;
  View<const int64_t> places{&best.data->position, best.shape, best.strides, x.engine};
  for (int64_t& stride : places.strides) stride *= sizeof(Best) / sizeof(int64_t);
  copy(found, places);
  return found;
}

/// The least of `ranks` at which the predicate holds. They rise along every axis, or fall if `backwards`.
/// It looks at slabs of up to `budget` elements, twice as many each time, and splits any slice that has more.
int64_t search(bool backwards, int axis, int64_t& budget, const auto& predicate, const Positions& ranks,
               const auto&... inputs) {
  const int64_t count = ranks.shape.count();
  if (count <= budget) {
    budget += count;
    return mapReduce(predicate, Least(), nowhere, ranks, inputs...).item();
  }
  const int64_t size = ranks.shape[axis];
  int64_t found = nowhere;
  for (int64_t done = 0, taken = 0; done < size && found == nowhere; done += taken) {
    taken = std::clamp<int64_t>(budget / (count / size), 1, size - done);
    const int64_t start = backwards ? size - done - taken : done;
    found = search(backwards, axis + 1, budget, predicate, ranks.slice(axis, start, start + taken),
                   inputs.slice(axis, start, start + taken)...);
  }
  return found;
}

template <class Predicate>
std::optional<int64_t> find(bool backwards, Predicate predicate, const auto&... inputs) {
  Positions ranks = positions(commonEngine(inputs...), commonShape(inputs...));
  for (int axis = 0; backwards && axis < ranks.shape.size(); ++axis) ranks = ranks.flip(axis);
  // A first look that takes about as long as asking for it.
  int64_t budget = ranks.engine->isHost() ? 1 << 12 : 1 << 22;
  const int64_t rank = search(backwards, 0, budget, PositionIf<Predicate>{predicate}, ranks,
                              reading(inputs).broadcastTo(ranks.shape)...);
  if (rank == nowhere) return std::nullopt;
  return backwards ? ranks.shape.count() - 1 - rank : rank;
}

}  // namespace TRESTLE_PRIMITIVES_VERSION
}  // namespace detail

inline namespace TRESTLE_PRIMITIVES_VERSION {

/// Along one axis, which stays with size 1, or else the row-major position among all elements.
/// The first of ties wins, and so does the first NaN, as in NumPy. Elements need < and ==.
Buffer<int64_t> argmax(const auto& x, std::optional<int64_t> axis = {}) {
  return detail::argBest<true>(x, axis);
}
Buffer<int64_t> argmin(const auto& x, std::optional<int64_t> axis = {}) {
  return detail::argBest<false>(x, axis);
}

/// The row-major position of the first or last element for which predicate(inputs...) holds. They wait for
/// the answer, and read about twice as far as they have to, at most.
std::optional<int64_t> findFirst(auto predicate, const auto&... inputs) {
  return detail::find(false, predicate, inputs...);
}
std::optional<int64_t> findLast(auto predicate, const auto&... inputs) {
  return detail::find(true, predicate, inputs...);
}

}  // namespace TRESTLE_PRIMITIVES_VERSION
}  // namespace trestle::primitives
