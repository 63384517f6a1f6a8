// Named tensors in the safetensors format.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tensor/array.h"

namespace trestle {

struct NamedArray {
  std::string name;
  Array array;
};

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  std::vector<NamedArray> tensors;
  Metadata metadata;
};

/// The tensors come in the order of their data. BOOL becomes i8, 16-bit integers i32, and U64 i64.
TensorFile readSafetensors(const std::filesystem::path& path);
/// Checks the header as above, but touches no tensor.
Metadata readSafetensorsMetadata(const std::filesystem::path& path);

/// Writes atomically. Wider element types go first, which aligns every tensor; otherwise the order is kept.
void writeSafetensors(const std::filesystem::path& path, const TensorFile& file);

}  // namespace trestle
