#include "graph/dtype.h"

#include <array>
#include <cstring>

#include "graph/error.h"

namespace trestle {

const DTypeInfo& info(DType dtype) {
  static constexpr std::array<DTypeInfo, 16> table{{
      {"f32", 1, 4, DType::f32},
      {"f64", 1, 8, DType::f64},
      {"f16", 1, 2, DType::f32},
      {"bf16", 1, 2, DType::f32},
      {"i64", 1, 8, DType::i64},
      {"i32", 1, 4, DType::i64},
      {"u32", 1, 4, DType::u32},
      {"i8", 1, 1, DType::i64},
      {"u8", 1, 1, DType::i64},
      {"bool", 1, 1, DType::i64},
      {"f8e4m3", 1, 1, DType::f32},
      {"f8e5m2", 1, 1, DType::f32},
      {"f4e2m1", 2, 1, DType::f32},
      {"i2", 4, 1, DType::i64},
      {"u2", 4, 1, DType::i64},
      {"u1", 8, 1, DType::i64},
  }};
  return table[static_cast<size_t>(dtype)];
}

int64_t byteSize(DType dtype, int64_t count) {
  const DTypeInfo& type = info(dtype);
  if (type.blockElements > 1) count = (count + type.blockElements - 1) / type.blockElements;
  return count * type.blockBytes;
}

DType arithmeticType(DType dtype) {
  if (dtype <= DType::boolean) return dtype;
  if (isFloat(dtype)) return DType::f32;
  return dtype == DType::i2 ? DType::i8 : DType::u8;
}

void throwNoHostType(DType dtype) {
  throw InputError("{} has no C++ type; cast it to {} first", toString(dtype),
                   toString(arithmeticType(dtype)));
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (arithmeticType(a) != a || arithmeticType(b) != b) return promote(arithmeticType(a), arithmeticType(b));
  if (a == DType::boolean || b == DType::boolean) return std::min(a, b);
  if (isFloat(a) != isFloat(b)) return isFloat(a) ? a : b;
  // Neither of f16 and bf16 holds the other, nor does a signed or an unsigned integer of one size.
  if (byteSize(a, 1) == byteSize(b, 1)) {
    if (isFloat(a)) return DType::f32;
    return byteSize(a, 1) == 1 ? DType::i32 : DType::i64;
  }
  const DType wider = byteSize(a, 1) > byteSize(b, 1) ? a : b;
  return wider == DType::u32 ? DType::i64 : wider;
}

std::string toString(const TensorType& type) {
  return fmt::format("{}{}", toString(type.dtype), toString(type.shape));
}

void copyStrided(const Dims& shape, DType toType, void* to, const Dims& toStrides, DType fromType,
                 const void* from, const Dims& fromStrides) {
  if (shape.count() == 0) return;
  const Dims dense = denseStrides(shape);
  const bool flat = sameLayout(shape, toStrides, dense) && sameLayout(shape, fromStrides, dense);
  if (flat && toType == fromType) {
    std::memcpy(to, from, byteSize(toType, shape.count()));
    return;
  }
  if (toType == fromType && isEncoded(toType) && !isPacked(toType)) toType = fromType = DType::u8;
  if (isEncoded(toType)) throwNoHostType(toType);
  const Dims rows = flat ? Dims{} : shape.slice(0, shape.size() - 1);
  const int64_t width = flat ? shape.count() : shape[-1];
  const int64_t toStep = flat ? 1 : toStrides[-1];
  const int64_t fromStep = flat ? 1 : fromStrides[-1];
  Dims row = Dims::filled(rows.size(), 0);
  for (bool more = true; more; more = advance(row, rows)) {
    const int64_t toStart = dot(row, toStrides);
    const int64_t fromStart = dot(row, fromStrides);
    visit(toType, [&]<class To>(To) {
      visit(fromType, [&]<class From>(From) {
        To* out = static_cast<To*>(to) + toStart;
        const From* in = static_cast<const From*>(from) + fromStart;
        for (int64_t i = 0; i < width; ++i) out[i * toStep] = convert<To>(in[i * fromStep]);
      });
    });
  }
}

}  // namespace trestle
