// Takes the place of onednn.cpp in a build without that library. bf16 is then widened for the f32 kernels.
#include "contexts/cpu/onednn.h"

namespace trestle::cpu {

KernelRule withOneDnn(const KernelRule& rule) { return rule; }

std::optional<std::string> oneDnnVersion() { return std::nullopt; }

}  // namespace trestle::cpu
