#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "tensor/array.h"

namespace trestle::test {

/// Any element type, up to four axes, perhaps no elements, and arbitrary bits.
inline Array randomArray(std::mt19937& random) {
  constexpr std::array types{DType::f32, DType::f64, DType::f16, DType::bf16, DType::i64,
                             DType::i32, DType::u32, DType::i8,  DType::u8};
  Dims shape = Dims::filled(static_cast<int>(random() % 5), 0);
  for (int64_t& size : shape) size = static_cast<int64_t>(random() % 6);
  Array array(types[random() % types.size()], shape);
  for (std::byte& byte : array.bytes()) byte = static_cast<std::byte>(random());
  return array;
}

inline bool identical(const Array& a, const Array& b) {
  return a.type() == b.type() && std::ranges::equal(a.bytes(), b.bytes());
}

/// The values as the host stores them.
template <class T>
std::string bytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace trestle::test
