// Runs what the kernel generator writes.
#pragma once

#include "contexts/cuda/stream.h"

namespace trestle::cuda {

/// Returns at once: the sources compile in the background, until Kernel::prepare.
std::unique_ptr<Kernel> createGenerated(const codegen::Routine& routine, CudaStream& stream);

}  // namespace trestle::cuda
