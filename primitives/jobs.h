// The three kinds of job that all primitives come down to, in the form that both processors take.
// What is constexpr here runs on the GPU too.
#pragma once

#include <array>
#include <bit>
#include <cstdlib>
#include <tuple>

#include "primitives/view.h"

namespace trestle::primitives::detail {

template <class Index>
constexpr Index divideUp(Index count, std::type_identity_t<Index> divisor) {
  return (count + divisor - 1) / divisor;
}

/// Where one element lies in each of N operands. Two more entries give its place along the packed axis, and
/// along the spread one.
template <size_t N, class Index = int64_t>
using Offsets = std::array<Index, N + 2>;

template <size_t N, class Index = int64_t>
struct Axis {
  Index size = 1;
  Offsets<N, Index> strides{};

  /// Places past the end, which nothing reads, may wrap.
  constexpr Offsets<N, Index> step(Offsets<N, Index> from, Index steps) const {
    for (size_t i = 0; i < from.size(); ++i)
      from[i] += static_cast<std::make_unsigned_t<Index>>(steps) * strides[i];
    return from;
  }
  /// On the packed axis: how many elements there are from this one to the end.
  constexpr Index rest(const Offsets<N, Index>& at) const { return size - at[N]; }
};

/// For each axis, how far a step along it moves in the memory of all the views together.
template <class... Views>
Dims spacingOf(const Dims& shape, const Views&... views) {
  Dims spacing = Dims::filled(shape.size(), 0);
  for (int axis = 0; axis < shape.size(); ++axis)
    spacing[axis] = (0 + ... + (std::is_pointer_v<decltype(views.data)> ? std::abs(views.strides[axis]) : 0));
  return spacing;
}

/// Visits some axes of N operands in the order of memory, with neighbours merged where strides allow.
template <size_t N, class Index = int64_t>
struct Walk {
  /// Axes of size 1 drop out, which is how a caller leaves some to another walk.
  Walk(const Dims& shape, const std::array<Dims, N>& strides, const Dims& spacings)
      : count(static_cast<Index>(shape.count())) {
    Dims order;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != 1) order.push_back(axis);
    }
    std::ranges::sort(order, {}, [&](int64_t axis) { return std::pair(spacings[axis], -axis); });
    for (const int64_t axis : order) {
      Axis<N, Index> next{static_cast<Index>(shape[axis])};
      for (size_t i = 0; i < N; ++i) next.strides[i] = static_cast<Index>(strides[i][axis]);
      append(next);
    }
    if (!order.empty()) spacing = spacings[order[0]];
  }

  constexpr Offsets<N, Index> at(Index index, Offsets<N, Index> from = {}) const {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < outermost; ++axis) {
      const auto further =
          static_cast<Index>(static_cast<std::make_unsigned_t<Index>>(index) / axes[axis].size);
      from = axes[axis].step(from, index - (further * axes[axis].size));
      index = further;
    }
    return axes[outermost].step(from, index);
  }

  /// Makes each step along the innermost axis cover a pack of `width` elements, and returns that axis as it
  /// was.
  Axis<N, Index> pack(Index width) {
    axes[0].strides[N] = 1;
    const Axis<N, Index> packed = axes[0];
    axes[0] = {divideUp(packed.size, width), packed.step({}, width)};
    recount();
    return packed;
  }

  /// Makes each step cover `ways` places, spread evenly over the longest axis. Returns the size that this
  /// had, with the strides from one such place to the next.
  Axis<N, Index> spread(Index ways) {
    Axis<N, Index>& longest =
        *std::ranges::max_element(axes.begin(), axes.begin() + outermost + 1, {}, &Axis<N, Index>::size);
    longest.strides[N + 1] = 1;
    const Axis<N, Index> spread{longest.size, longest.step({}, divideUp(longest.size, ways))};
    longest.size = divideUp(longest.size, ways);
    recount();
    return spread;
  }

  /// Takes only `length` steps along the packed axis, then all of axis `next`, and then the rest of the
  /// first.
  void tile(Index length, int next) {
    std::swap(axes[1], axes[next]);
    std::copy_backward(&axes[2], &axes[outermost] + 1, &axes[outermost + 1] + 1);
    ++outermost;
    axes[2] = {divideUp(axes[0].size, length), axes[0].step({}, length)};
    axes[0].size = length;
    recount();
  }

  Index count = 1;
  int64_t spacing = INT64_MAX;  ///< Of the innermost axis.
  int outermost = 0;
  std::array<Axis<N, Index>, Dims::maxRank + 1> axes;  ///< From the innermost.

 private:
  void append(const Axis<N, Index>& next) {
    Axis<N, Index>& last = axes[outermost];
    if (last.size == 1) {
      last = next;
    } else if (last.step({}, last.size) == next.strides) {
      last.size *= next.size;
    } else {
      axes[++outermost] = next;
    }
  }

  void recount() {
    count = 1;
    for (int axis = 0; axis <= outermost; ++axis) count *= axes[axis].size;
  }
};

/// A run of steps, cut up so that workers can share it and no sum grows long enough to lose its small terms.
struct Parts {
  int64_t length = 1;
  int64_t count = 1;

  static Parts of(int64_t steps, int64_t length) {
    return {std::max<int64_t>(std::min(length, steps), 1), std::max<int64_t>(divideUp(steps, length), 1)};
  }
};

template <class Pointer>
using ElementAt = std::remove_cvref_t<decltype(std::declval<Pointer>()[0])>;

template <class Total, class Term>
constexpr bool holds = !(std::is_integral_v<Total> && std::is_floating_point_v<Term>);

struct Same {
  constexpr auto operator()(const auto& value) const { return value; }
};

/// Each part of the reduced axes gives a row of results. The operands are the sources, and then that row.
template <class Index, class T, class Map, class Combine, class... Sources>
struct Reduction {
  static_assert(holds<T, std::invoke_result_t<const Map&, const ElementAt<Sources>&...>>,
                "the identity gives the totals their type: write 0.0F, not 0");
  static constexpr size_t result = sizeof...(Sources);
  static constexpr size_t operands = result + 1;

  Map map;
  Combine combine;
  T identity;
  std::tuple<Sources...> sources;
  Walk<operands, Index> kept;
  Walk<operands, Index> reduced;
  Index results = kept.count;

  // The processor chooses the rest.
  bool packsKept = false;
  Axis<operands, Index> packed{};
  Axis<operands, Index> spread{};
  Parts parts{};
};

/// Scans each of `lines` along an axis. A line in several parts takes three passes: one for the total of each
/// part, a scan of those, and one for the results.
template <class T, class Combine, class From = T, class To = T>
struct Scan {
  static_assert(holds<T, From>, "the identity gives the totals their type: write 0.0F, not 0");

  Combine combine;
  T identity;
  const From* from;
  To* to;
  Axis<2> along;
  Walk<2> lines;
  /// 1 for an exclusive scan, which reads each line as if the identity stood before it.
  int shift = 0;

  // The processor chooses the rest.
  Axis<2> packed{};
  Parts parts{};
  /// How many totals each part has: one for every line, and perhaps some that are not used.
  int64_t slots = 0;

  bool linesAreAdjacent() const {
    return lines.spacing < std::abs(along.strides[0]) + std::abs(along.strides[1]);
  }

  int64_t totalCount() const { return parts.count == 1 ? 0 : parts.count * slots; }
  Scan<T, Combine> ofTotals(T* totals) const {
    return {combine,
            identity,
            totals,
            totals,
            {parts.count, {slots, slots}},
            {{slots}, {Dims{1}, Dims{1}}, {2}},
            0,
            {},
            {parts.count},
            slots};
  }
};

enum class Pass : uint8_t { totals, results };

template <class T, class Combine, class From, class To>
Scan<T, Combine, From, To> scanJob(const View<To>& to, const View<const From>& from, int axis,
                                   Combine combine, T identity, bool exclusive) {
  return {combine,
          identity,
          from.data,
          to.data,
          {to.shape[axis], {from.strides[axis], to.strides[axis]}},
          {to.shape.with(axis, 1), {from.strides, to.strides}, spacingOf(to.shape, from, to)},
          exclusive ? 1 : 0};
}

/// Walks in the order of `to`, which is its second operand.
template <class T>
struct Copy {
  const T* from;
  T* to;
  Walk<2> walk;
  Axis<2> packed{};

  /// If `from` runs along another axis, as in a transpose, goes in bands of `band` packs, which use whole
  /// cache lines of both.
  void pack(int64_t width, int64_t band) {
    int finest = 0;
    for (int axis = 1; axis <= walk.outermost; ++axis) {
      const int64_t stride = std::abs(walk.axes[axis].strides[0]);
      if (stride != 0 && stride < std::abs(walk.axes[finest].strides[0])) finest = axis;
    }
    packed = walk.pack(width);
    if (finest != 0) walk.tile(std::min(band, walk.axes[0].size), finest);
  }
};

}  // namespace trestle::primitives::detail
