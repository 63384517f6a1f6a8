// The ways in which cuBLASLt and cuDNN can run a call, its epilogue included. There may be none.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// Takes a matmul that Gemm::require has seen.
Candidates cublasCandidates(const Call& call, CudaStream& stream);
/// Takes one of the three convolutions, with channels-last operands.
Candidates cudnnCandidates(const Call& call, CudaStream& stream);

}  // namespace trestle::cuda
