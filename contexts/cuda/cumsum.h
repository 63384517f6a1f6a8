// The one kernel that nvcc compiles ahead of time, since it calls CUB.
#pragma once

#include "engine/context.h"

namespace trestle::cuda {

KernelRule cumsumRule();

}  // namespace trestle::cuda
