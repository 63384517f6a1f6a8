// The engine's kernel factory. Its claims touch no device.
#pragma once

#include "contexts/codegen/routine.h"
#include "engine/context.h"

namespace trestle::cuda {

/// The kernels need a CudaStream.
void addRules(Context& context, const codegen::Target& target);

/// The generated kernels that may run a claimed call.
std::vector<codegen::Routine> routinesFor(const Call& call, const codegen::Target& target,
                                          bool deterministic);

}  // namespace trestle::cuda
