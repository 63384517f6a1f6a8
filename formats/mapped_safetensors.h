// The tensors of a safetensors file, left where they lie.
#pragma once

#include <map>
#include <string>

#include "formats/elements.h"
#include "formats/file.h"
#include "graph/ops/quantized.h"

namespace trestle {

struct StoredTensor {
  const ElementFormat* format;
  Dims shape;
  /// Not always aligned: early writers did not pad the header.
  std::span<const std::byte> bytes;
  std::shared_ptr<const MappedFile> file;
  /// Only in GGUF. The format is then U8, and the shape still counts numbers.
  Quantization quantization = Quantization::none;

  Array decode() const { return decodeElements(bytes, *format, shape); }
  /// Whether the bytes can be read where they lie, as values of this type.
  bool liesAs(DType dtype) const {
    return !isEncoded(dtype) && format == &elementFormat(dtype) &&
           reinterpret_cast<uintptr_t>(bytes.data()) % format->bytes == 0;
  }
};

/// Checks the header as readSafetensors does, and touches no tensor. `metadata`, if given, is that of the
/// same file, though another process may replace it at any time.
std::map<std::string, StoredTensor> mapSafetensors(const std::filesystem::path& path,
                                                   std::map<std::string, std::string>* metadata = nullptr);

}  // namespace trestle
