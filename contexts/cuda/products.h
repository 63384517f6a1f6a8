// Matrix products and convolutions: which go to a library, and which to a generated kernel.
#pragma once

#include "contexts/cuda/stream.h"

namespace trestle::cuda {

bool claimProduct(Call& call);
std::unique_ptr<Kernel> createProduct(const Call& call, CudaStream& stream);
/// Whether a generated kernel runs it. One also does when the library has nothing for this device.
bool isDirect(const Call& call);
/// The same for scaledMatmulOp.
bool claimScaledProduct(Call& call);
std::unique_ptr<Kernel> createScaledProduct(const Call& call, CudaStream& stream);

}  // namespace trestle::cuda
