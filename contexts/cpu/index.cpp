// Gather, scatter-add and assign, on gapless tensors seen as [outer, axis, inner]; and nonzero.
#include <cstring>
#include <numeric>

#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {
namespace {

class IndexKernel : public Kernel {
 protected:
  /// `indexed` is the tensor that the positions point into, and `listed` the other.
  IndexKernel(const Call& call, const Operand& indexed, const Operand& listed, int threads)
      : dtype(listed.dtype), indexStride(call.inputs[1].strides[0]) {
    const int64_t axis = call.attrs.integer("axis");
    size = indexed.shape[axis];
    count = listed.shape[axis];
    inner = (size > count ? indexed : listed).strides[axis];
    if (size == 1 && count == 1) inner = 1;
    outer = listed.shape.count() / (count * inner);
    workers = workersFor(
        threads, static_cast<double>(outer * count * 4) + static_cast<double>(call.outputs[0].bytes()) / 8);
  }

  DType dtype;
  int64_t outer = 1;
  int64_t size = 1;
  int64_t count = 1;
  int64_t inner = 1;
  int64_t indexStride;
  int workers = 1;
};

class GatherKernel final : public IndexKernel {
 public:
  GatherKernel(const Call& call, int threads) : IndexKernel(call, call.inputs[0], call.outputs[0], threads) {}

  void run(const Launch& launch) override {
    parallel(workers, [&](int worker) {
      visit(dtype, [&]<class T>(T) { copyRows<T>(launch, Range{0, outer * count}.share(worker, workers)); });
    });
  }

 private:
  template <class T>
  void copyRows(const Launch& launch, Range rows) const {
    const T* slab = static_cast<const T*>(launch.inputs[0]) + (rows.first / count * size * inner);
    T* to = static_cast<T*>(launch.outputs[0]) + (rows.first * inner);
    // Copies of the members, which a store might otherwise change for all that the compiler knows.
    const auto* index = static_cast<const uint64_t*>(launch.inputs[1]);
    const auto [step, limit, width] = std::tuple(indexStride, static_cast<uint64_t>(size), inner);
    for (int64_t left = rows.size(), first = rows.first % count; left > 0; first = 0, slab += size * inner) {
      const int64_t last = std::min(count, first + left);
      left -= last - first;
      if (width == 1) {
#pragma GCC unroll 4
        for (int64_t i = first; i < last; ++i) *to++ = index[i * step] < limit ? slab[index[i * step]] : T{};
        continue;
      }
      for (int64_t i = first; i < last; ++i) {
        const uint64_t place = index[i * step];
        to = place < limit ? std::copy_n(slab + (place * width), width, to) : std::fill_n(to, width, T{});
      }
    }
  }
};

class ScatterAddKernel final : public IndexKernel {
 public:
  ScatterAddKernel(const Call& call, int threads)
      : IndexKernel(call, call.outputs[0], call.inputs[0], threads) {}

  void run(const Launch& launch) override {
    parallel(workers, [&](int worker) {
      visit(dtype, [&]<class T>(T) {
        if constexpr (std::is_arithmetic_v<T>)
          addRows<T>(launch, Range{0, outer * size}.share(worker, workers));
      });
    });
  }

 private:
  /// A worker owns rows of the result and picks out their terms, so the order of each sum is fixed.
  template <class T>
  void addRows(const Launch& launch, Range rows) const {
    T* const result = static_cast<T*>(launch.outputs[0]);
    std::fill(result + (rows.first * inner), result + (rows.last * inner), T{});
    const auto* index = static_cast<const uint64_t*>(launch.inputs[1]);
    const auto [step, terms, width] = std::tuple(indexStride, count, inner);
    for (int64_t slab = rows.first / size; slab * size < rows.last; ++slab) {
      const T* from = static_cast<const T*>(launch.inputs[0]) + (slab * terms * width);
      // Counted from the first of this slab that it owns, so that one comparison checks a position.
      const int64_t first = std::max<int64_t>(rows.first - (slab * size), 0);
      const auto owned = static_cast<uint64_t>(std::min(rows.last - (slab * size), size) - first);
      T* const to = result + (((slab * size) + first) * width);
      for (int64_t i = 0; i < terms; ++i, from += width) {
        const uint64_t row = index[i * step] - first;
        if (row >= owned) continue;
        if (width == 1) {
          to[row] += *from;
        } else {
          std::transform(from, from + width, to + (row * width), to + (row * width), std::plus<T>());
        }
      }
    }
  }
};

class AssignKernel final : public IndexKernel {
 public:
  AssignKernel(const Call& call, int threads) : IndexKernel(call, call.outputs[0], call.inputs[2], threads) {}

  void run(const Launch& launch) override {
    const int64_t bytes = byteSize(dtype, inner);
    for (int64_t row = 0; row < outer * count; ++row) {
      const int64_t place = static_cast<const int64_t*>(launch.inputs[1])[row % count * indexStride];
      if (place >= 0 && place < size) {
        std::memcpy(static_cast<std::byte*>(launch.outputs[0]) + ((row / count * size + place) * bytes),
                    static_cast<const std::byte*>(launch.inputs[2]) + (row * bytes), bytes);
      }
    }
  }
};

class NonzeroKernel final : public Kernel {
 public:
  NonzeroKernel(const Call& call, int threads)
      : length_(call.inputs[0].shape[0]),
        stride_(call.inputs[0].strides[0]),
        count_(call.outputs[0].shape[0]),
        workers_(workersFor(threads, static_cast<double>(length_))),
        starts_(workers_ + 1) {}

  void run(const Launch& launch) override {
    const auto* flags = static_cast<const uint8_t*>(launch.inputs[0]);
    auto* positions = static_cast<int64_t*>(launch.outputs[0]);
    const auto shareOf = [&](int worker) { return Range{0, length_}.share(worker, workers_); };
    if (workers_ > 1) {
      parallel(workers_, [&, stride = stride_](int worker) {
        int64_t found = 0;
        for (auto [at, end] = shareOf(worker); at < end; ++at) found += flags[at * stride] != 0 ? 1 : 0;
        starts_[worker + 1] = found;
      });
      std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    }
    starts_.back() = count_;
    parallel(workers_, [&, stride = stride_](int worker) {
      // Every position is written and only some are kept: a branch would be mispredicted.
      const int64_t last = std::min(starts_[worker + 1], count_);
      int64_t to = starts_[worker];
      for (auto [at, end] = shareOf(worker); at < end && to < last; ++at) {
        positions[to] = at;
        to += flags[at * stride] != 0 ? 1 : 0;
      }
    });
  }

 private:
  int64_t length_;
  int64_t stride_;
  int64_t count_;
  int workers_;
  /// Where each worker's positions go, and then their end.
  std::vector<int64_t> starts_;
};

template <class K>
std::unique_ptr<Kernel> create(const Call& call, Stream& stream) {
  return std::make_unique<K>(call, threadsOf(stream));
}

}  // namespace

bool followFirstInput(Call& call) {
  const Dims order = axisOrder(call.inputs[0].shape, call.inputs[0].strides);
  if (!call.inputs[0].isDense(order)) call.inputs[0].require(order);
  call.outputs[0].require(order);
  return true;
}

KernelRule gatherRule() { return {followFirstInput, create<GatherKernel>}; }
KernelRule assignRule() { return {nullptr, create<AssignKernel>}; }
KernelRule nonzeroRule() { return {nullptr, create<NonzeroKernel>}; }
KernelRule scatterAddRule() { return widening({followFirstInput, create<ScatterAddKernel>}); }

}  // namespace trestle::cpu
