// From views to a job on their engine's processor.
#pragma once

#include <functional>

#include "primitives/cpu.h"

// A file that nvcc compiles has other versions of these functions, which the linker must not mix up.
#ifdef __CUDACC__
#include "primitives/cuda.cuh"
/// Goes after a lambda's brackets, or before a function, that may run on either processor.
#define TRESTLE_ANYWHERE __host__ __device__
#define TRESTLE_PRIMITIVES_VERSION with_cuda
#else
#define TRESTLE_ANYWHERE
#define TRESTLE_PRIMITIVES_VERSION host_only
#endif

namespace trestle::primitives::detail {

template <class T, class Pointer>
auto reading(const View<T, Pointer>& view) {
  if (view.strides.size() != view.shape.size())
    throw InputError("the strides {} do not fit the shape {}", toString(view.strides), toString(view.shape));
  return View<const T, std::conditional_t<std::is_pointer_v<Pointer>, const T*, Pointer>>{
      view.data, view.shape, view.strides, view.engine};
}

template <class First, class... Others>
Context& commonEngine(const First& first, const Others&... others) {
  for (const Context* other : std::array{first.engine, others.engine...}) {
    if (other != first.engine)
      throw InputError("one view is on '{}' and another on '{}'; move one of them first", first.engine->name,
                       other->name);
  }
  return *first.engine;
}

template <class First, class... Others>
Dims commonShape(const First& first, const Others&... others) {
  Dims shape = first.shape;
  ((shape = broadcastShapes(shape, others.shape)), ...);
  return shape;
}

/// Whether the ranges of memory that two views span have anything in common.
bool mayOverlap(const auto& a, const auto& b) {
  const auto span = [](const auto& view) {
    auto low = view.data;
    for (int axis = 0; axis < view.shape.size(); ++axis)
      low += std::min<int64_t>((view.shape[axis] - 1) * view.strides[axis], 0);
    return std::pair(low, low + extent(view.shape, view.strides));
  };
  return std::less<>()(span(a).first, span(b).second) && std::less<>()(span(b).first, span(a).second);
}

/// The inputs have one shape. `to` is row-major, and has size 1 where that is reduced.
template <class Processor, class T, class Map, class Combine, class... Inputs>
void reduce(Processor& processor, const View<T>& to, Map map, Combine combine, T identity,
            const Inputs&... inputs) {
  Dims reduced = commonShape(inputs...);
  for (int axis = 0; axis < reduced.size(); ++axis) {
    if (to.shape[axis] != 1) reduced[axis] = 1;
  }
  const Dims spacing = spacingOf(reduced, inputs...);
  const auto run = [&]<class Index>(Index) {
    Reduction<Index, T, Map, Combine, decltype(Inputs::data)...> job{
        map,
        combine,
        identity,
        {inputs.data...},
        {to.shape, {inputs.strides..., to.strides}, spacing},
        {reduced, {inputs.strides..., Dims::filled(reduced.size(), 0)}, spacing}};
    processor.plan(job);
    if (job.parts.count == 1) return processor.run(job, to.data);
    const Buffer<T> rows(*to.engine, {job.parts.count, job.results});
    processor.run(job, rows.data);
    reduce(processor, View<T>{to.data, {1, job.results}, rows.strides, to.engine}, Same(), combine, identity,
           reading(rows));
  };
  if (to.shape.count() == 0) return;
  // This leaves room for the steps that go a little past the end.
  constexpr int64_t narrowLimit = 2000000000;
  const int64_t reach = std::max(
      {to.shape.count() * std::max<int64_t>(reduced.count(), 1), extent(inputs.shape, inputs.strides)...});
  reach < narrowLimit ? run(typename Processor::NarrowIndex{}) : run(int64_t{});
}

inline namespace TRESTLE_PRIMITIVES_VERSION {

/// Calls `work` with the engine's processor, while holding its queue.
void onProcessorOf(Context& engine, const auto& work) {
  Queue& queue = *Queue::of(engine);
  const std::scoped_lock lock(queue.mutex);
  if (engine.isHost()) return work(Cpu(*queue.stream));
  if (engine.name != "cuda" && !engine.name.starts_with("cuda:"))
    throw InputError("the primitives run on cpu and cuda, not on '{}'; move the values to one of those",
                     engine.name);
#ifdef __CUDACC__
  const OnDeviceOf scope(*queue.stream);
  work(Cuda(*queue.stream));
#else
  throw InputError("to run a primitive on '{}', compile the file that calls it with nvcc", engine.name);
#endif
}

}  // namespace TRESTLE_PRIMITIVES_VERSION
}  // namespace trestle::primitives::detail
