// Launches as CUDA graphs.
#pragma once

#include "contexts/cuda/stream.h"

namespace trestle::cuda {

/// One graph, in which launches that do not wait for each other run side by side.
std::unique_ptr<Replay> recordGraph(CudaStream& stream, std::vector<Launch> launches);

/// The seconds that a launch takes on the device, as the mean of `runs` in a row within a graph.
double timeLaunch(CudaStream& stream, const Launch& launch, int runs);

}  // namespace trestle::cuda
