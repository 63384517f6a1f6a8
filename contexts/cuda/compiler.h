// NVRTC. Nothing here needs a GPU.
#pragma once

#include <cstdint>
#include <string>

namespace trestle::cuda {

/// Machine code runs on cards of one capability. PTX runs on later ones too, whose driver compiles it.
enum class Form : uint8_t { machineCode, ptx };

/// A program for one compute capability. Throws Error with the compiler's log.
std::string compile(const std::string& text, int architecture, Form form = Form::machineCode);
/// The same through the cache on disk. Any number of threads may call it; only one per core compiles at a
/// time.
std::string compileCached(const std::string& text, int architecture, Form form = Form::machineCode);

}  // namespace trestle::cuda
