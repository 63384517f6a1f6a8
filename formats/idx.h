// The IDX files of MNIST and its relatives.
#pragma once

#include <filesystem>

#include "tensor/array.h"

namespace trestle {

/// Reads a plain or gzipped file. 16-bit integers become i32.
Array readIdx(const std::filesystem::path& path);

}  // namespace trestle
