// Reductions, products with a vector, scans and copies.
#pragma once

#include "primitives/dispatch.h"

namespace trestle::primitives::inline TRESTLE_PRIMITIVES_VERSION {

/// Combines map(inputs...) over `axes`, which stay with size 1. `combine` must be associative and
/// commutative. The totals have the type of its identity.
template <class T, class Map, class Combine, class... Inputs>
Buffer<T> mapReduceOver(const Dims& axes, Map map, Combine combine, T identity, const Inputs&... inputs) {
  const Dims shape = detail::commonShape(inputs...);
  Dims kept = shape;
  for (const int64_t axis : axes) kept[axisOf(shape, axis)] = 1;
  Buffer<T> results(detail::commonEngine(inputs...), kept);
  detail::onProcessorOf(*results.engine, [&](auto processor) {
    detail::reduce(processor, results, map, combine, identity, detail::reading(inputs).broadcastTo(shape)...);
  });
  return results;
}

/// The same over everything.
template <class T, class Map, class Combine, class... Inputs>
Buffer<T> mapReduce(Map map, Combine combine, T identity, const Inputs&... inputs) {
  return mapReduceOver(allAxes(detail::commonShape(inputs...).size()), map, combine, identity, inputs...);
}

template <class T, class Combine>
Buffer<T> reduceOver(const Dims& axes, Combine combine, T identity, const auto& x) {
  return mapReduceOver(axes, detail::Same(), combine, identity, x);
}

template <class T, class Combine>
Buffer<T> reduce(Combine combine, T identity, const auto& x) {
  return mapReduce(detail::Same(), combine, identity, x);
}

/// y[i] = the sum over j of multiply(a[i, j], x[j]). `add` must be associative and commutative.
template <class T, class Multiply, class Add>
Buffer<T> matvec(Multiply multiply, Add add, T zero, const auto& a, const auto& x) {
  if (a.shape.size() != 2 || x.shape != Dims{a.shape[1]})
    throw InputError("matvec: the shapes {} and {} do not fit", toString(a.shape), toString(x.shape));
  Buffer<T> y = mapReduceOver({1}, multiply, add, zero, a, x);
  y.shape = {a.shape[0]};
  y.strides = {1};
  return y;
}

/// y[j] = the sum over i of multiply(x[i], a[i, j]).
template <class T, class Multiply, class Add>
Buffer<T> vecmat(Multiply multiply, Add add, T zero, const auto& x, const auto& a) {
  if (a.shape.size() != 2 || x.shape != Dims{a.shape[0]})
    throw InputError("vecmat: the shapes {} and {} do not fit", toString(x.shape), toString(a.shape));
  Buffer<T> y = mapReduceOver({1}, multiply, add, zero, x, a.transpose());
  y.shape = {a.shape[1]};
  y.strides = {1};
  return y;
}

enum class Prefix : uint8_t { inclusive, exclusive };

/// y[i] = x[0] * ... * x[i] along an axis, or only up to x[i - 1] if exclusive, where * is `combine`. That
/// must be associative, and need not commute. Elements are converted to the type of its identity.
template <class T, class Combine>
Buffer<T> scan(int64_t axis, Combine combine, T identity, const auto& x, Prefix prefix = Prefix::inclusive) {
  Buffer<T> y(*x.engine, x.shape);
  auto job = detail::scanJob(y, detail::reading(x), axisOf(x.shape, axis), combine, identity,
                             prefix == Prefix::exclusive);
  detail::onProcessorOf(*x.engine, [&](auto processor) {
    if (x.shape.count() == 0) return;
    const Buffer<T> totals(*x.engine, {processor.plan(job)});
    processor.run(job, totals.data);
  });
  return y;
}

/// `from` broadcasts to `to`, and may overlap it. Where both have adjacent, aligned elements, they move
/// `bytes` at a time; 0 leaves that to the engine.
template <int bytes = 0, class T, class From>
void copy(const View<T>& to, const View<From>& from) {
  static_assert(std::is_same_v<T, std::remove_const_t<From>>, "both views need one element type");
  static_assert(bytes == 0 || (bytes > 0 && bytes <= 64 && std::has_single_bit(unsigned{bytes})),
                "an access has 1, 2, 4, ... or 64 bytes");
  Context& engine = detail::commonEngine(to, from);
  const View<const T> source = detail::reading(from).broadcastTo(to.shape);
  if (to.shape.count() == 0) return;
  detail::Copy<T> job{
      source.data,
      to.data,
      {to.shape, {source.strides, to.strides}, detail::spacingOf(to.shape, detail::reading(to))}};
  if (job.walk.spacing == 0)
    throw InputError("copy: the destination repeats its elements: its strides are {}", toString(to.strides));
  if (detail::mayOverlap(to, from)) {
    const Buffer<T> between(engine, from.shape);
    copy<bytes>(between, from);
    return copy<bytes>(to, between);
  }
  detail::onProcessorOf(engine, [&](auto processor) { processor.template run<bytes>(job); });
}

}  // namespace trestle::primitives::inline TRESTLE_PRIMITIVES_VERSION
