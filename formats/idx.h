// The IDX files of MNIST and its relatives.
#pragma once

#include <filesystem>
#include <optional>

#include "formats/elements.h"

namespace trestle {

/// Reads a plain or gzipped file. 16-bit integers become i32.
Array readIdx(const std::filesystem::path& path);

/// Leaves the values on disk. Gives nothing unless the file is plain and whole, and they are single bytes.
std::optional<MappedArray> mapIdx(const std::filesystem::path& path);

}  // namespace trestle
