// The ways in which cuBLASLt and cuDNN can run a call, its epilogue included. There may be none.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// Takes a matmul that Gemm::require has seen.
Candidates cublasCandidates(const Call& call, CudaStream& stream);
/// Takes a convolution with the same padding at both ends, and lays the axes of all operands out in `order`.
/// Some of cuDNN's engines accept uneven padding and then give wrong results.
Candidates cudnnCandidates(const Call& call, const Dims& order, CudaStream& stream);

/// Whether a convolution is just a matrix product over the channels.
bool isPointwise(const Call& call);
/// From both libraries and from our own tiled kernel, for any convolution with channels-last operands.
Candidates convolutionCandidates(const Call& call, CudaStream& stream);

}  // namespace trestle::cuda
