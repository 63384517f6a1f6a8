#include "graph/dtype.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "graph/error.h"

namespace trestle {
namespace {

/// An axis of a copy, with its strides on both sides.
struct Axis {
  int64_t size = 1;
  int64_t to = 0;
  int64_t from = 0;
};

/// At least two, and else as few as the layouts allow. The last is the one along which `to` is densest, and
/// the one before it, of the rest, that along which `from` is.
std::vector<Axis> axesOfCopy(const Dims& shape, const Dims& toStrides, const Dims& fromStrides) {
  std::vector<Axis> given;
  for (int a = 0; a < shape.size(); ++a) {
    if (shape[a] > 1) given.push_back({shape[a], toStrides[a], fromStrides[a]});
  }
  std::ranges::sort(given, std::greater(), [](const Axis& axis) { return std::abs(axis.to); });
  std::vector<Axis> axes;
  for (const Axis& axis : given) {
    if (!axes.empty() && axes.back().to == axis.size * axis.to && axes.back().from == axis.size * axis.from) {
      axes.back() = {axes.back().size * axis.size, axis.to, axis.from};
    } else {
      axes.push_back(axis);
    }
  }
  while (axes.size() < 2) axes.insert(axes.begin(), Axis{});
  std::ranges::sort(axes.begin(), axes.end() - 1, std::greater(),
                    [](const Axis& axis) { return std::abs(axis.from); });
  return axes;
}

template <class To, class From>
void copyAlong(std::span<const Axis> axes, To* to, const From* from) {
  const Axis rows = axes[0];
  if (axes.size() > 2) {
    for (int64_t i = 0; i < rows.size; ++i)
      copyAlong(axes.subspan(1), to + (i * rows.to), from + (i * rows.from));
    return;
  }
  const Axis columns = axes[1];
  // A transposition goes by bands of columns, so that both sides use whole cache lines.
  const int64_t band = rows.size > 1 && std::abs(rows.from) < std::abs(columns.from) ? 32 : columns.size;
  for (int64_t first = 0; first < columns.size; first += band) {
    const int64_t count = std::min(band, columns.size - first);
    for (int64_t row = 0; row < rows.size; ++row) {
      To* out = to + (row * rows.to) + (first * columns.to);
      const From* in = from + (row * rows.from) + (first * columns.from);
      for (int64_t i = 0; i < count; ++i) out[i * columns.to] = convert<To>(in[i * columns.from]);
    }
  }
}

}  // namespace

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
  if (type.blockElements > 1) count = divideUp(count, type.blockElements);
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
  const std::vector<Axis> axes = axesOfCopy(shape, toStrides, fromStrides);
  visit(toType, [&]<class To>(To) {
    visit(fromType,
          [&]<class From>(From) { copyAlong(axes, static_cast<To*>(to), static_cast<const From*>(from)); });
  });
}

}  // namespace trestle
