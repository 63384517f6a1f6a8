// Runs what the kernel generator writes.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// Returns at once: the sources compile in the background, until Kernel::prepare.
std::unique_ptr<Kernel> createGenerated(const codegen::Routine& routine, CudaStream& stream);
/// Those of the routines that differ.
Candidates generatedCandidates(const std::vector<codegen::Routine>& routines, CudaStream& stream);

}  // namespace trestle::cuda
