// What the primitives are measured against on cuda: CUB, cuBLAS and cudaMemcpy, on the same stream.
#pragma once

#include <cublas_v2.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_reduce.cuh>

#include "primitives/primitives.h"

namespace trestle::primitives {

struct Every {
  const float* data;
  int64_t stride;
  constexpr float operator()(int64_t i) const { return data[i * stride]; }
};

class Vendor {
 public:
  explicit Vendor(Context& engine)
      : stream_(static_cast<cudaStream_t>(Queue::of(engine)->stream->native())),
        scratch_(engine, {scratchBytes}) {
    check(cublasCreate(&cublas_));
    check(cublasSetStream(cublas_, stream_));
  }
  Vendor(const Vendor&) = delete;
  ~Vendor() { cublasDestroy(cublas_); }

  void sum(const View<float>& x, float* y) const {
    withIterator(x, [&](auto from, size_t bytes) {
      check(cub::DeviceReduce::Sum(scratch_.data, bytes, from, y, x.shape[0], stream_));
    });
  }
  void scan(const View<float>& x, float* y) const {
    withIterator(x, [&](auto from, size_t bytes) {
      check(cub::DeviceScan::InclusiveSum(scratch_.data, bytes, from, y, x.shape[0], stream_));
    });
  }
  void copy(const float* x, float* y, int64_t count) const {
    check(cudaMemcpyAsync(y, x, count * sizeof(float), cudaMemcpyDeviceToDevice, stream_));
  }
  /// To cuBLAS, a row-major matrix is its transpose.
  void product(const View<float>& a, const float* x, float* y, bool vectorFirst) const {
    const float one = 1;
    const float zero = 0;
    check(cublasSgemv(cublas_, vectorFirst ? CUBLAS_OP_N : CUBLAS_OP_T, a.shape[1], a.shape[0], &one, a.data,
                      a.strides[0], x, 1, &zero, y, 1));
  }

 private:
  static constexpr int64_t scratchBytes = 1 << 24;

  static void check(int status) {
    if (status != 0) throw Error("a CUDA library failed with status {}", status);
  }
  template <class Action>
  static void withIterator(const View<float>& x, const Action& action) {
    if (x.strides[0] == 1) return action(x.data, scratchBytes);
    action(
        thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0), Every{x.data, x.strides[0]}),
        scratchBytes);
  }

  cudaStream_t stream_;
  Buffer<std::byte> scratch_;
  cublasHandle_t cublas_ = nullptr;
};

}  // namespace trestle::primitives
