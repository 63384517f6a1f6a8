// All that differs between GPU languages is in a prelude. trestle_codegen.h lists what one must define.
#pragma once

#include <string_view>

#include "contexts/codegen/routine.h"

namespace trestle::codegen {

/// For NVRTC. It needs no header, and the kernel's one parameter is an array of the addresses.
extern const std::string_view cudaPrelude;

/// What every program has after its prelude.
extern const char* const commonText;
/// One of the kernels that follow those.
std::string kernelText(const Routine& routine, const Source& step);
/// The whole text of a kernel named `run`.
std::string programText(std::string_view prelude, const Routine& routine, const Source& step);

}  // namespace trestle::codegen
