#pragma once

#include "contexts/cuda/device.h"
#include "engine/context.h"

namespace trestle::cuda {

/// NCCL's, if every rank has it and a GPU of its own. The first claim is a meeting of all ranks.
KernelRule collectiveRule(const Device& device);

/// From nccl.cpp, a module of its own, so that the engine runs without NCCL. Each rank calls it once.
extern "C" void trestleConnectNccl(const Device& device, KernelRule& rule);

}  // namespace trestle::cuda
