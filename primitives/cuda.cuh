// The jobs on a GPU. Only nvcc reads this file; docs/primitives.md has its flags.
#pragma once

#include <cub/device/device_scan.cuh>
#include <cub/util_ptx.cuh>
#include <functional>
#include <numeric>

#include "primitives/jobs.h"

namespace trestle::primitives::detail {

constexpr int blockThreads = 256;
constexpr int warpThreads = 32;
constexpr int widestAccess = 16;
constexpr int cacheLine = 128;

inline int powerOfTwoFor(int64_t count, int64_t most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

/// From Hopper on, a kernel is started before the last has ended, which hides the time that starting takes.
/// It must call this before it touches memory.
__device__ inline void awaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// Neighbouring elements, aligned for the widest access that divides their size.
template <class T, int width>
struct alignas(std::max(std::gcd<size_t>(sizeof(T) * width, widestAccess), alignof(T))) Pack {
  T at[width];
};

/// Whether an operand's packs are adjacent elements, and start at multiples of their alignment.
template <int width, class Pointer, class Axis>
bool isAligned(Pointer data, size_t operand, const Axis& packed, const Axis& spread, const auto& walk,
               const auto& other) {
  if constexpr (std::is_pointer_v<Pointer>) {
    auto bits = reinterpret_cast<uintptr_t>(data);
    const auto include = [&](const Axis& axis) {
      bits |= axis.size > 1 ? axis.strides[operand] * sizeof(*data) : 0;
    };
    include(spread);
    std::ranges::for_each(walk.axes, include);
    std::ranges::for_each(other.axes, include);
    return packed.strides[operand] == 1 && bits % alignof(Pack<ElementAt<Pointer>, width>) == 0;
  } else {
    return false;
  }
}

/// The packs that a thread has in flight at once. Nothing waits for what `load` returns until it is unpacked,
/// so a kernel should load all its operands first.
template <int packs, int width, size_t N, class Index>
class Batch {
 public:
  template <class T>
  using Values = std::array<Pack<T, width>, packs>;
  /// Narrow elements share registers.
  template <class T>
  using Loaded =
      std::conditional_t<sizeof(T) < 4 && sizeof(T) * width % 4 == 0,
                         std::array<Pack<uint32_t, (sizeof(T) * width + 3) / 4>, packs>, Values<T>>;

  __device__ Batch(const Offsets<N, Index>& first, const Axis<N, Index>& packed, const Axis<N, Index>& spread)
      : first_(first), packed_(packed), spread_(spread) {
#pragma unroll
    for (int p = 0; p < packs; ++p) {
      valid_[p] =
          start(p)[N + 1] < spread.size ? static_cast<int>(std::min<Index>(packed.rest(start(p)), width)) : 0;
      whole_ &= valid_[p] <= 0 || valid_[p] == width;
    }
  }

  /// Calls action(pack, i) for those elements that exist.
  __device__ void forEach(const auto& action) const {
#pragma unroll
    for (int i = 0; i < packs * width; ++i) {
      if (i % width < valid_[i / width]) action(i / width, i % width);
    }
  }

  template <size_t operand, class Pointer, class T = ElementAt<Pointer>>
  __device__ Loaded<T> load(Pointer from, bool aligned) const {
    const Index stride = packed_.strides[operand];
    Values<T> values{};
    if constexpr (std::is_pointer_v<Pointer>) {
      if (aligned && whole_) {
        Loaded<T> loaded{};
        forEachPack([&](int p) {
          loaded[p] = *reinterpret_cast<const Loaded<T>::value_type*>(from + start(p)[operand]);
        });
        return loaded;
      }
      if (stride == 0) {
        forEachPack([&](int p) { values[p].at[0] = from[start(p)[operand]]; });
        return std::bit_cast<Loaded<T>>(values);
      }
    }
    forEach([&](int p, int i) { values[p].at[i] = from[packed_.step(start(p), i)[operand]]; });
    return std::bit_cast<Loaded<T>>(values);
  }

  template <size_t operand, class Pointer, class T = ElementAt<Pointer>>
  __device__ Values<T> unpack(Pointer, const Loaded<T>& loaded) const {
    auto values = std::bit_cast<Values<T>>(loaded);
    if (std::is_pointer_v<Pointer> && packed_.strides[operand] == 0) {
#pragma unroll
      for (int i = 0; i < packs * width; ++i) values[i / width].at[i % width] = values[i / width].at[0];
    }
    return values;
  }

  template <size_t operand, class T>
  __device__ void store(T* to, bool aligned, const Values<T>& values) const {
    if (aligned && whole_) {
      forEachPack([&](int p) { *reinterpret_cast<Pack<T, width>*>(to + start(p)[operand]) = values[p]; });
    } else {
      forEach([&](int p, int i) { to[packed_.step(start(p), i)[operand]] = values[p].at[i]; });
    }
  }

 private:
  __device__ Offsets<N, Index> start(int pack) const { return spread_.step(first_, pack); }
  __device__ void forEachPack(const auto& action) const {
    forEach([&](int p, int i) {
      if (i == 0) action(p);
    });
  }

  Offsets<N, Index> first_;
  const Axis<N, Index>& packed_;
  const Axis<N, Index>& spread_;
  int valid_[packs];
  bool whole_ = true;
};

/// How a block's threads share a reduction: `near` neighbours take different results, `lanes` such groups
/// share the work on those, and further threads take further results.
struct Team {
  int near = 1;
  int lanes = 1;
  /// Blocks for each part.
  unsigned blocks = 1;
  /// A bit for each source.
  unsigned aligned = 0;
};

constexpr int reductionBatch = 4;

/// The widest access for the widest source, as long as the totals fit in registers.
template <class T, class... Sources>
constexpr int reductionWidth = static_cast<int>(std::bit_floor(std::max<size_t>(
    std::min(
        {64 / sizeof(T), (widestAccess / (std::is_pointer_v<Sources> ? sizeof(ElementAt<Sources>) : 1))...}),
    1)));

/// As many as there are registers for.
template <class Index, class Totals>
constexpr int residentBlocks = 4 - (sizeof(Index) > 4) - (sizeof(Totals) > 32);

template <int width, class Index, class Job, class T, size_t... n>
__global__ void __launch_bounds__(blockThreads, residentBlocks<Index, Pack<T, width>>)
    reduceKernel(const __grid_constant__ Job job, Team team, T* results, std::index_sequence<n...>) {
  const int nearBits = __ffs(team.near) - 1;
  const int laneBits = __ffs(team.lanes) - 1;
  const int lane = (threadIdx.x >> nearBits) & (team.lanes - 1);
  const int slot = (threadIdx.x >> nearBits >> laneBits << nearBits) | (threadIdx.x & (team.near - 1));
  const unsigned part = job.parts.count == 1 ? 0 : blockIdx.x / team.blocks;
  const Index pack =
      (static_cast<Index>(blockIdx.x - (part * team.blocks)) * (blockThreads >> laneBits)) + slot;
  const auto start = job.kept.at(pack);
  const auto length = static_cast<Index>(job.parts.length);
  const Index first = part * length;
  const Index end = pack < job.kept.count ? first + std::min(job.reduced.count - first, length) : 0;
  awaitEarlierKernels();

  T totals[width];
  for (T& total : totals) total = job.identity;
  for (Index step = first + lane; step < end; step += team.lanes) {
    const Batch<reductionBatch, width, Job::operands, Index> batch(job.reduced.at(step, start), job.packed,
                                                                   job.spread);
    const std::tuple loaded{
        batch.template load<n>(std::get<n>(job.sources), (team.aligned >> n & 1U) != 0)...};
    const std::tuple values{batch.template unpack<n>(std::get<n>(job.sources), std::get<n>(loaded))...};
    batch.forEach([&](int p, int i) {
      totals[i] = job.combine(totals[i], static_cast<T>(job.map(std::get<n>(values)[p].at[i]...)));
    });
  }

  // The lanes pool their totals in pairs.
  __shared__ alignas(T) std::byte memory[sizeof(T) * width * blockThreads];
  auto& table = *reinterpret_cast<T(*)[width][blockThreads]>(memory);
  const auto finish = [&]<int count>(std::integral_constant<int, count>) {
    for (int half = team.lanes / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (lane >= half && lane < 2 * half) table[i][threadIdx.x] = totals[i];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (lane < half) totals[i] = job.combine(totals[i], table[i][threadIdx.x + (half * team.near)]);
      }
    }
    if (lane > 0 || pack >= job.kept.count) return;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (i == 0 || i < job.packed.rest(start))
        results[(part * job.results) + job.packed.step(start, i)[Job::result]] = totals[i];
    }
  };
  if (job.packsKept) return finish(std::integral_constant<int, width>());
#pragma unroll
  for (int i = 1; i < width; ++i) totals[0] = job.combine(totals[0], totals[i]);
  finish(std::integral_constant<int, 1>());
}

template <class T>
constexpr int scanBatch = std::clamp<int>(64 / sizeof(T), 2, 16);

/// Up to a warp of neighbouring threads. All of the warp must make the same calls.
struct Lanes {
  int count;

  __device__ int own() const { return threadIdx.x & (count - 1); }
  /// Scans each of the values across the lanes.
  template <class T, int n, class Combine>
  __device__ void scan(T (&values)[n], const Combine& combine) const {
    for (int distance = 1; distance < count; distance *= 2) {
#pragma unroll
      for (T& value : values) {
        const T earlier = cub::ShuffleUp<warpThreads>(value, distance, 0, ~0U);
        if (own() >= distance) value = combine(earlier, value);
      }
    }
  }
  template <class T>
  __device__ T ofLast(const T& value) const {
    return cub::ShuffleIndex<warpThreads>(value, threadIdx.x | (count - 1), ~0U);
  }
};

/// Each part of a line has its own lanes. They start from up to `lookBack` of the totals before theirs.
template <class Job, class T>
__global__ void __launch_bounds__(blockThreads)
    scanKernel(const __grid_constant__ Job job, Lanes lanes, Pass pass, T* totals, int lookBack) {
  constexpr int batch = scanBatch<T>;
  const int lane = lanes.own();
  const int64_t task = ((int64_t{blockIdx.x} * blockThreads) + threadIdx.x) >> (__ffs(lanes.count) - 1);
  const int64_t part = job.parts.count == 1 ? task >= job.slots : task / job.slots;
  const Offsets<2> line = job.lines.at(task - (part * job.slots));
  const Offsets<2> gap = job.along.step({}, lanes.count);
  const int64_t first = part * job.parts.length;
  const int64_t length = std::min(job.parts.length, job.along.size - first);
  awaitEarlierKernels();

  // The totals of earlier batches, and of this one so far, are kept apart for the sake of accuracy.
  T far = job.identity;
  if (lookBack > 0) {
    const int count = length > 0 ? static_cast<int>(std::min<int64_t>(part, lookBack)) : 0;
    const int each = divideUp(count, lanes.count);
    T shares[] = {job.identity};
#pragma unroll 8
    for (int i = lane * each; i < std::min(count, (lane + 1) * each); ++i)
      shares[0] = job.combine(shares[0], totals[task - ((count - i) * job.slots)]);
    lanes.scan(shares, job.combine);
    far = lanes.ofLast(shares[0]);
  }
  for (int64_t done = 0; done < job.parts.length; done += batch * lanes.count) {
    const int64_t place = first + done + lane;
    const auto left = static_cast<int>(std::clamp<int64_t>(length - done - lane, 0, batch * warpThreads));
    const auto* from = job.from + job.along.step(line, place - job.shift)[0];
    auto* to = job.to + job.along.step(line, place)[1];
    T values[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i, from += gap[0]) {
      const bool exists = i * lanes.count < left && (i > 0 || place >= job.shift);
      values[i] = exists ? static_cast<T>(*from) : job.identity;
    }
    lanes.scan(values, job.combine);
    T near = job.identity;
#pragma unroll
    for (int i = 0; i < batch; ++i, to += gap[1]) {
      if (pass == Pass::results && i * lanes.count < left)
        *to = static_cast<ElementAt<decltype(to)>>(job.combine(far, job.combine(near, values[i])));
      near = job.combine(near, lanes.ofLast(values[i]));
    }
    far = job.combine(far, near);
  }
  if (pass == Pass::totals && lane == 0 && length > 0) totals[task] = far;
}

/// One line of a scan, as an iterator for CUB.
template <class T, class Pointer>
struct LineIterator {
  using iterator_category = std::random_access_iterator_tag;
  using value_type = T;
  using difference_type = int64_t;
  using pointer = T*;
  using reference = std::conditional_t<std::is_const_v<std::remove_pointer_t<Pointer>>, T, T&>;

  Pointer data;
  int64_t stride;
  /// It starts at -1 for an exclusive scan.
  int64_t place = 0;
  T identity{};

  constexpr LineIterator operator+(int64_t steps) const { return {data, stride, place + steps, identity}; }
  constexpr reference operator*() const { return (*this)[0]; }
  constexpr reference operator[](int64_t i) const {
    if constexpr (!std::is_reference_v<reference>) {
      if (place + i < 0) return identity;
    }
    return static_cast<reference>(data[(place + i) * stride]);
  }
};

template <int width, class T>
__global__ void __launch_bounds__(blockThreads)
    copyKernel(const __grid_constant__ Copy<T> job, bool fromAligned, bool toAligned) {
  const int64_t step = (int64_t{blockIdx.x} * blockThreads) + threadIdx.x;
  const Axis<2> alone;
  const Batch<1, width, 2, int64_t> batch(job.walk.at(step), job.packed, alone);
  awaitEarlierKernels();
  if (step >= job.walk.count) return;
  const auto loaded = batch.template load<0>(job.from, fromAligned);
  batch.template store<1>(job.to, toAligned, batch.template unpack<0>(job.from, loaded));
}

/// Each job is planned, and then run as often as wanted. The stream's device must be the current one.
class Cuda {
 public:
  /// For the offsets of reductions that are small enough. It saves registers and instructions.
  using NarrowIndex = int32_t;

  explicit Cuda(Stream& stream)
      : stream_(static_cast<cudaStream_t>(stream.native())), deterministic_(stream.options.deterministic) {}

  template <class Index, class T, class Map, class Combine, class... Sources>
  void plan(Reduction<Index, T, Map, Combine, Sources...>& job) {
    static_assert(sizeof(T) <= 128, "on cuda, a total may have up to 128 bytes");
    // A few terms are better read by one thread, along with those of the next results.
    job.packsKept = job.kept.spacing < job.reduced.spacing ||
                    job.reduced.count <= std::min<Index>(job.kept.count, reductionBatch);
    job.packed = (job.packsKept ? job.kept : job.reduced).pack(reductionWidth<T, Sources...>);
    job.spread = job.reduced.spread(reductionBatch);
    const int64_t packs = job.kept.count;
    const int64_t batches = job.reduced.count;

    // Lanes must pool their totals, so each gets a few rounds, unless that leaves the GPU idle.
    int lanes =
        powerOfTwoFor(std::clamp((waveThreads / 2 / packs) + 1, batches / fewRounds, batches), blockThreads);
    int near = 1;
    if (job.packsKept) {
      near = powerOfTwoFor(job.kept.axes[0].size, warpThreads);
      // A small job is better off with narrow reads than with a second launch.
      const int enough = powerOfTwoFor(divideUp(batches, fewRounds), blockThreads);
      if (packs * batches <= waveThreads * fewRounds && enough < blockThreads)
        near = std::min(near, blockThreads / enough);
    } else {
      // Enough to read whole cache lines, but not so many that they would read far apart.
      lanes = std::max(lanes, powerOfTwoFor(batches, cacheLine / widestAccess));
      if (job.reduced.outermost > 0 && packs >= blockThreads)
        lanes = std::min(lanes, powerOfTwoFor(job.reduced.axes[0].size, blockThreads));
    }
    lanes = std::min(lanes, blockThreads / near);
    const int64_t blocks = divideUp<int64_t>(packs, blockThreads / lanes);
    team_ = {near, lanes, blockCount(blocks)};

    // One wave of blocks, or several if each block still has a fair amount to do.
    const int64_t rounds = divideUp<int64_t>(batches, lanes);
    const int64_t wanted = std::clamp(blocks * rounds / (2 * fewRounds), +waveBlocks, 16 * waveBlocks);
    const int64_t parts = rounds <= fewRounds ? 1 : std::max(wanted / blocks, divideUp(rounds, mostRounds));
    job.parts = Parts::of(batches, std::max<int64_t>(divideUp(rounds, parts), 1) * lanes);
  }

  template <class Index, class T, class Map, class Combine, class... Sources>
  void run(const Reduction<Index, T, Map, Combine, Sources...>& job, T* results) {
    constexpr int width = reductionWidth<T, Sources...>;
    [&]<size_t... n>(std::index_sequence<n...> all) {
      const auto bit = [&](auto data, size_t operand) {
        return isAligned<width>(data, operand, job.packed, job.spread, job.kept, job.reduced) ? 1U << operand
                                                                                              : 0U;
      };
      team_.aligned = (... | bit(std::get<n>(job.sources), n));
      launch(reduceKernel<width, Index, Reduction<Index, T, Map, Combine, Sources...>, T, n...>,
             team_.blocks * job.parts.count, job, team_, results, all);
    }(std::index_sequence_for<Sources...>{});
  }

  /// A long, single line goes to CUB, which reads it only once. The order of CUB's sums depends on timing.
  template <class T, class Combine, class From, class To>
  int64_t plan(Scan<T, Combine, From, To>& job) {
    lanes_ = job.linesAreAdjacent() && job.lines.axes[0].size >= 8 ? 1 : lanesFor(job.along.size);
    const int64_t threads = job.lines.count * lanes_;
    const int64_t rounds = divideUp(job.along.size, lanes_ * scanBatch<T>);
    const bool isShort = rounds <= 2 * lookBack();
    int64_t parts = threads >= waveThreads / 4 || rounds <= fewRounds ? 1 : 2 * waveThreads / threads;
    if (isShort) parts = std::min<int64_t>(parts, lookBack());
    job.parts = Parts::of(job.along.size, divideUp(rounds, parts) * lanes_ * scanBatch<T>);
    job.slots = job.lines.count;
    cubBytes_ = 0;
    if (job.lines.count > 1 || isShort || deterministic_) return job.totalCount();
    scanWithCub(job, nullptr);
    return divideUp(static_cast<int64_t>(cubBytes_), sizeof(T));
  }

  template <class T, class Combine, class From, class To>
  void run(const Scan<T, Combine, From, To>& job, T* totals) {
    if (cubBytes_ > 0) return scanWithCub(job, totals);
    const auto pass = [&]<class Job>(const Job& job, int lanes, Pass which, int back) {
      const int64_t blocks = divideUp(job.slots * job.parts.count * lanes, blockThreads);
      launch(scanKernel<Job, T>, blocks, job, {lanes}, which, totals, back);
    };
    if (job.parts.count == 1) return pass(job, lanes_, Pass::results, 0);
    pass(job, lanes_, Pass::totals, 0);
    if (job.parts.count <= lookBack()) return pass(job, lanes_, Pass::results, lookBack());
    pass(job.ofTotals(totals), lanesFor(job.parts.count), Pass::results, 0);
    pass(job, lanes_, Pass::results, 1);
  }

  /// `bytes` is the size of each access, or 0 for the widest.
  template <int bytes, class T>
  void run(Copy<T>& job) {
    constexpr int width =
        std::bit_floor(std::max<size_t>((bytes == 0 ? widestAccess : bytes) / sizeof(T), 1));
    job.pack(width, divideUp<int64_t>(cacheLine, width * sizeof(T)));
    const auto aligned = [&](const T* data, size_t operand) {
      return isAligned<width>(data, operand, job.packed, {}, job.walk, job.walk);
    };
    launch(copyKernel<width, T>, divideUp(job.walk.count, blockThreads), job, aligned(job.from, 0),
           aligned(job.to, 1));
  }

 private:
  /// What a large GPU runs at once. It is not asked of the card, so that all cut a job alike.
  static constexpr int64_t waveBlocks = 528;
  static constexpr int64_t waveThreads = waveBlocks * blockThreads;
  /// A round is one batch for each thread. A few take as long as a launch, and many make a sum inaccurate.
  static constexpr int64_t fewRounds = 4;
  static constexpr int64_t mostRounds = 64;

  static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    throw Error("CUDA failed in a primitive: {}", cudaGetErrorString(status));
  }

  static unsigned blockCount(int64_t blocks) {
    if (blocks > INT32_MAX)
      throw InputError("a primitive needs {} blocks of threads, and CUDA allows 2^31 - 1", blocks);
    return static_cast<unsigned>(blocks);
  }

  /// Full batches, but four lanes even for a short line, so that its stores are not scattered.
  static int lanesFor(int64_t length) {
    return std::max(powerOfTwoFor(divideUp<int64_t>(length, 16), warpThreads), powerOfTwoFor(length / 2, 4));
  }

  /// Up to this many totals are sooner added up by every part that needs them than scanned by another launch.
  int lookBack() const { return 32 * lanes_; }

  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), int64_t blocks,
              const std::type_identity_t<Arguments>&... arguments) const {
    int compiledFor = 0;
    check(cub::PtxVersion(compiledFor));
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const unsigned attributes = compiledFor >= 900 ? 1 : 0;
    const cudaLaunchConfig_t config{blockCount(blocks), blockThreads, 0, stream_, &early, attributes};
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  /// Without scratch memory, it only sets how much is needed.
  template <class T, class Combine, class From, class To>
  void scanWithCub(const Scan<T, Combine, From, To>& job, void* scratch) {
    const LineIterator<T, const From*> from{job.from, job.along.strides[0], -job.shift, job.identity};
    const LineIterator<To, To*> to{job.to, job.along.strides[1]};
    const auto scan = [&](auto combine) {
      check(cub::DeviceScan::InclusiveScan(scratch, cubBytes_, from, to, combine, job.along.size, stream_));
    };
    // CUB has tunings for its own name for a sum.
    if constexpr (std::is_same_v<Combine, std::plus<>> || std::is_same_v<Combine, std::plus<T>>) {
      scan(::cuda::std::plus<>());
    } else {
      scan(job.combine);
    }
  }

  cudaStream_t stream_;
  bool deterministic_;
  // What `plan` leaves for `run`.
  Team team_;
  int lanes_ = 1;
  size_t cubBytes_ = 0;
};

/// Makes a stream's device the thread's current one for a while.
class OnDeviceOf {
 public:
  explicit OnDeviceOf(Stream& stream) {
    // A failure here shows in the launch that follows.
    cudaGetDevice(&outer_);
    cudaStreamGetDevice(static_cast<cudaStream_t>(stream.native()), &own_);
    if (own_ != outer_) cudaSetDevice(own_);
  }
  OnDeviceOf(const OnDeviceOf&) = delete;
  OnDeviceOf& operator=(const OnDeviceOf&) = delete;
  ~OnDeviceOf() {
    if (own_ != outer_) cudaSetDevice(outer_);
  }

 private:
  int outer_ = 0;
  int own_ = 0;
};

}  // namespace trestle::primitives::detail
