#include "formats/elements.h"

#include <algorithm>
#include <cstring>

#include "graph/error.h"

namespace trestle {
namespace {

constexpr auto formats = std::to_array<ElementFormat>({
    {"f4", "F32", 4, DType::f32},
    {"f8", "F64", 8, DType::f64},
    {"f2", "F16", 2, DType::f16},
    {"", "BF16", 2, DType::bf16},
    {"i8", "I64", 8, DType::i64},
    {"i4", "I32", 4, DType::i32},
    {"u4", "U32", 4, DType::u32},
    {"i1", "I8", 1, DType::i8},
    {"u1", "U8", 1, DType::u8},
    {"b1", "BOOL", 1, DType::boolean},
    {"", "F8_E4M3", 1, DType::f8e4m3},
    {"", "F8_E5M2", 1, DType::f8e5m2},
    {"i2", "I16", 2, DType::i32},
    {"u2", "U16", 2, DType::i32},
    {"u8", "U64", 8, DType::i64},
});

/// Spreads the 16-bit values packed at the front of an i32 array, last first so that none is overwritten.
template <class Narrow>
void widenInPlace(Array& array) {
  const std::span<int32_t> wide = array.values<int32_t>();
  const std::byte* packed = array.bytes().data();
  for (size_t i = wide.size(); i-- > 0;) {
    Narrow value = 0;
    std::memcpy(&value, packed + (i * sizeof value), sizeof value);
    wide[i] = value;
  }
}

}  // namespace

std::span<const ElementFormat> elementFormats() { return formats; }

const ElementFormat& elementFormat(DType dtype) {
  const auto* format = std::ranges::find(formats, dtype, &ElementFormat::dtype);
  if (format != formats.end()) return *format;
  throw InputError("files cannot hold {}; cast it to {} first", toString(dtype),
                   toString(arithmeticType(dtype)));
}

bool sameBytes(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() &&
         (a.empty() || a.data() == b.data() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

Array decodeElements(std::span<const std::byte> bytes, const ElementFormat& format, const Dims& shape,
                     std::endian order) {
  const int64_t size = shape.count() * format.bytes;
  if (size != std::ssize(bytes)) {
    throw InputError("the shape {} needs {} bytes of data, but there are {}{}", toString(shape), size,
                     bytes.size(), size > std::ssize(bytes) ? "; the file may be cut short" : "");
  }
  Array array(format.dtype, shape);
  std::byte* data = array.bytes().data();
  std::copy_n(bytes.data(), size, data);
  if (order == std::endian::big && format.bytes > 1) {
    for (int64_t at = 0; at < size; at += format.bytes) std::reverse(data + at, data + at + format.bytes);
  }
  if (format.dtype == DType::boolean) {
    for (std::byte& truth : array.bytes()) truth = std::min(truth, std::byte{1});
  }
  if (format.numpy == "i2") widenInPlace<int16_t>(array);
  if (format.numpy == "u2") widenInPlace<uint16_t>(array);
  if (format.numpy == "u8") {
    for (const int64_t value : array.values<int64_t>()) {
      if (value < 0) throw InputError("the value {} does not fit in int64", static_cast<uint64_t>(value));
    }
  }
  return array;
}

}  // namespace trestle
