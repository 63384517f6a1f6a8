// The ways in which cuBLASLt and cuDNN can run a call, its epilogue included. There may be none.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// Takes a matmul that Gemm::require has seen.
Candidates cublasCandidates(const Call& call, CudaStream& stream);
/// Takes one of the three convolutions, with channels-last operands and the same padding at both ends.
/// Some of cuDNN's engines accept uneven padding and then give wrong results.
Candidates cudnnCandidates(const Call& call, CudaStream& stream);

/// The same for any padding: what is uneven goes into a larger copy of the image.
Candidates convolutionCandidates(const Call& call, CudaStream& stream);

}  // namespace trestle::cuda
