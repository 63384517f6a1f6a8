// The tensors that torch.save wrote, in its zip layout or in that from before PyTorch 1.6.
#pragma once

#include "formats/mapped_safetensors.h"

namespace trestle {

/// The file may hold only tensors and plain containers, and no code in it is run. A tensor's name is the keys
/// and list positions that lead to it, joined by dots; other values are left out. Tensors stay in the file,
/// except those that are not row-major there, which are copied.
std::map<std::string, StoredTensor> mapTorchFile(const std::filesystem::path& path);

}  // namespace trestle
