// Element types, and the host's conversions between them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "graph/dims.h"

namespace trestle {

enum class DType : uint8_t {
  // What kernels load and store.
  f32,
  f64,
  f16,
  bf16,
  i64,
  i32,
  u32,
  i8,
  u8,
  // Encoded: the planner holds these as codes in u8, so every engine has them. See graph/encodings.h.
  boolean,
  f8e4m3,  ///< Up to 448. It has no infinity, so larger values become NaN.
  f8e5m2,  ///< Up to 57344, with infinities.
  f4e2m1,  ///< Up to 6, where it saturates. It has no NaN.
  i2,
  u2,
  u1,
};

/// Elements are stored in blocks, so that packed and block-quantised types fit the same description.
struct DTypeInfo {
  std::string_view name;
  int blockElements;
  int blockBytes;
  /// What arithmetic on it is done in: f32, f64, i64 or u32.
  DType compute;
};

const DTypeInfo& info(DType dtype);
inline std::string_view toString(DType dtype) { return info(dtype).name; }
inline DType computeType(DType dtype) { return info(dtype).compute; }
inline bool isFloat(DType dtype) { return computeType(dtype) == DType::f32 || dtype == DType::f64; }
inline bool isEncoded(DType dtype) { return dtype >= DType::boolean; }
/// Whether several elements share a byte. They fill it from its lowest bit, in row-major order.
inline bool isPacked(DType dtype) { return info(dtype).blockElements > 1; }
/// What results computed from it are stored as: itself, unless it is an 8-bit float or packed.
DType arithmeticType(DType dtype);
int64_t byteSize(DType dtype, int64_t count);
/// The type that holds both, as in PyTorch: a float beats an integer, which beats bool; then the wider wins.
DType promote(DType a, DType b);

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  /// Rounds to nearest, ties to even; a NaN stays one.
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<uint16_t>((nan ? wide | 0x400000U : wide + 0x7fffU + ((wide >> 16U) & 1U)) >> 16U);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

/// Its conversions have no calls or jumps, so that loops over them vectorise.
struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffffU;
    // The last place of 0.5 is the smallest f16, so the addition rounds a subnormal.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ffU;
    const uint32_t normal = (size - biasGap + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
    uint32_t magnitude = normal < infinity ? normal : infinity;
    magnitude = size < std::bit_cast<uint32_t>(0x1p-14F) ? subnormal : magnitude;
    magnitude = size > 0x7f800000U ? infinity | 0x200U : magnitude;
    bits = static_cast<uint16_t>(magnitude | ((wide >> 16U) & 0x8000U));
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
    const uint32_t normal = (size << 13U) + (size < infinity ? biasGap : 2 * biasGap);
    return std::bit_cast<float>((size < 0x400U ? subnormal : normal) | ((bits & 0x8000U) << 16U));
  }

 private:
  static constexpr uint32_t infinity = 0x7c00;
  /// Between the two types' exponent biases, in an f32's exponent field.
  static constexpr uint32_t biasGap = (127U - 15U) << 23U;
};

[[noreturn]] void throwNoHostType(DType dtype);

/// Calls `f` with a zero of the C++ type that stores `dtype`. Throws if there is none.
template <class F>
decltype(auto) visit(DType dtype, F&& f) {
  switch (dtype) {
    case DType::f64: return f(double{});
    case DType::f16: return f(Float16{});
    case DType::bf16: return f(BFloat16{});
    case DType::i64: return f(int64_t{});
    case DType::i32: return f(int32_t{});
    case DType::u32: return f(uint32_t{});
    case DType::i8: return f(int8_t{});
    case DType::u8:
    case DType::boolean: return f(uint8_t{});
    case DType::f32: return f(float{});
    default: throwNoHostType(dtype);
  }
}

template <class T>
constexpr DType dtypeOf() {
  if constexpr (std::is_same_v<T, float>)
    return DType::f32;
  else if constexpr (std::is_same_v<T, double>)
    return DType::f64;
  else if constexpr (std::is_same_v<T, Float16>)
    return DType::f16;
  else if constexpr (std::is_same_v<T, BFloat16>)
    return DType::bf16;
  else if constexpr (std::is_same_v<T, int64_t>)
    return DType::i64;
  else if constexpr (std::is_same_v<T, int32_t>)
    return DType::i32;
  else if constexpr (std::is_same_v<T, uint32_t>)
    return DType::u32;
  else if constexpr (std::is_same_v<T, int8_t>)
    return DType::i8;
  else if constexpr (std::is_same_v<T, bool>)
    return DType::boolean;
  else {
    static_assert(std::is_same_v<T, uint8_t>, "not an element type");
    return DType::u8;
  }
}

/// A cast between element types. Integers wrap. A float is truncated towards zero, saturates at the
/// ends of int64, and becomes 0 if it is a NaN, where a plain C++ cast would be undefined.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr From limit = 0x1p63;
    if (value > -limit && value < limit) return static_cast<To>(static_cast<int64_t>(value));
    if (value >= limit) return static_cast<To>(INT64_MAX);
    return static_cast<To>(value < 0 ? INT64_MIN : 0);
  } else {
    return static_cast<To>(value);
  }
}

/// What a tensor is, apart from its values and its place in memory.
struct TensorType {
  DType dtype = DType::f32;
  Dims shape;

  int64_t bytes() const { return byteSize(dtype, shape.count()); }
  bool operator==(const TensorType&) const = default;
};

/// "f32[32, 784]".
std::string toString(const TensorType& type);

/// Copies host memory between two layouts and element types. Strides count elements. It does not encode or
/// decode, except that it reads bool.
void copyStrided(const Dims& shape, DType toType, void* to, const Dims& toStrides, DType fromType,
                 const void* from, const Dims& fromStrides);

}  // namespace trestle
