// NumPy's .npy files, versions 1 to 3.
#pragma once

#include <filesystem>
#include <optional>

#include "formats/elements.h"

namespace trestle {

/// Reads either byte order and either axis order. 16-bit integers become i32, and uint64 i64.
Array readNpy(const std::filesystem::path& path);

/// Leaves the values on disk. Gives nothing unless they are stored as an Array would hold them.
std::optional<MappedArray> mapNpy(const std::filesystem::path& path);

/// Writes atomically. What NumPy lacks is widened: floats to f32, and packed integers to 8 bits.
void writeNpy(const std::filesystem::path& path, const Array& array);

}  // namespace trestle
