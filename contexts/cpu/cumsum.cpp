#include "contexts/common/cumsum.h"

#include "contexts/cpu/rules.h"
#include "primitives/cpu.h"

namespace trestle::cpu {

KernelRule cumsumRule() {
  using primitives::detail::Cpu;
  return widening({claimCumsum, [](const Call& call, Stream& stream) -> std::unique_ptr<Kernel> {
                     switch (call.inputs[0].dtype) {
                       case DType::f32: return std::make_unique<CumsumKernel<Cpu, float>>(call, stream);
                       case DType::f64: return std::make_unique<CumsumKernel<Cpu, double>>(call, stream);
                       default: return std::make_unique<CumsumKernel<Cpu, uint64_t>>(call, stream);
                     }
                   }});
}

}  // namespace trestle::cpu
