#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "contexts/common/cumsum.h"
#include "contexts/cuda/cumsum.h"
#include "primitives/cuda.cuh"

namespace trestle::cuda {

KernelRule cumsumRule() {
  using primitives::detail::Cuda;
  return {claimCumsum, [](const Call& call, Stream& stream) -> std::unique_ptr<Kernel> {
            const primitives::detail::OnDeviceOf scope(stream);
            switch (call.inputs[0].dtype) {
              case DType::f32: return std::make_unique<CumsumKernel<Cuda, float>>(call, stream);
              case DType::f64: return std::make_unique<CumsumKernel<Cuda, double>>(call, stream);
              case DType::f16: return std::make_unique<CumsumKernel<Cuda, float, __half>>(call, stream);
              case DType::bf16:
                return std::make_unique<CumsumKernel<Cuda, float, __nv_bfloat16>>(call, stream);
              default: return std::make_unique<CumsumKernel<Cuda, uint64_t>>(call, stream);
            }
          }};
}

}  // namespace trestle::cuda
