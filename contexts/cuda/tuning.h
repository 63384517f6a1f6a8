// Chooses among the ways to run a call by timing them, once: the choice is cached on disk.
#pragma once

#include "contexts/cuda/stream.h"

namespace trestle::cuda {

/// Makes a kernel, or returns null if this way turns out not to apply.
using Candidate = std::function<std::unique_ptr<Kernel>()>;

struct Candidates {
  /// The likeliest first.
  std::vector<Candidate> list;
  /// What the list depends on besides the call and the device, such as a library's version.
  std::string source;
};

/// The most workspace that a library's candidate may ask for.
int64_t workspaceLimit(const Call& call);

/// The fastest candidate; for a deterministic stream, the first. Null if none applies.
std::unique_ptr<Kernel> choose(const Call& call, const Candidates& candidates, CudaStream& stream);

}  // namespace trestle::cuda
