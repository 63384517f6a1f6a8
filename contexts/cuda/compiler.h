// NVRTC. Nothing here needs a GPU.
#pragma once

#include <string>

namespace trestle::cuda {

/// The machine code of a program for one compute capability. Throws Error with the compiler's log.
std::string compile(const std::string& text, int architecture);
/// The same through the cache on disk. Any number of threads may call it; only one per core compiles at a
/// time.
std::string compileCached(const std::string& text, int architecture);

}  // namespace trestle::cuda
