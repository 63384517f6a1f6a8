// Numbers as array files store them, including types that have no DType.
#pragma once

#include <bit>
#include <memory>
#include <span>
#include <string_view>

#include "tensor/array.h"

namespace trestle {

static_assert(std::endian::native == std::endian::little, "the file formats assume a little-endian host");

struct ElementFormat {
  std::string_view numpy;  ///< Without the byte order. Empty if NumPy lacks the type.
  std::string_view safetensors;
  int bytes;
  /// What it is read as: the same type, or one that holds its values.
  DType dtype;
};

/// An array that stays in its file.
struct MappedArray {
  TensorType type;
  std::shared_ptr<const std::byte> values;
};

/// The first entry with a given dtype is the one that stores it unchanged.
std::span<const ElementFormat> elementFormats();
const ElementFormat& elementFormat(DType dtype);

/// Many times as fast as std::ranges::equal, which takes std::byte one at a time.
bool sameBytes(std::span<const std::byte> a, std::span<const std::byte> b);

/// Throws InputError, before allocating, unless `bytes` is exactly an array of this shape.
Array decodeElements(std::span<const std::byte> bytes, const ElementFormat& format, const Dims& shape,
                     std::endian order = std::endian::little);

}  // namespace trestle
