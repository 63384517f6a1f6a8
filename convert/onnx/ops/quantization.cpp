// Casts, and quantisation. Quantised values are widened again before any product, so they save no time.
#include "convert/onnx/ops/ops.h"
#include "graph/ops/matmul.h"

namespace trestle::onnx {
namespace {

/// Values outside the type's range go to its ends.
Tensor saturated(const Tensor& x, const ElementType& element) {
  if (isFloat(element.dtype)) {
    const double most = element.dtype == DType::f8e4m3 ? 448 : 57344;
    return element.bits == 8 ? clip(cast(x, promote(x.dtype(), DType::f32)), -most, most) : x;
  }
  const double end = std::ldexp(1, element.bits - (element.isSigned ? 1 : 0));
  return clip(x, element.isSigned ? -end : 0, end - 1);
}

Tensors converted(const Call& c, const ElementType& element) {
  // What a float outside the range gives is left open; for integers below a byte, ONNX's reference has 0.
  if (isFloat(c[0].dtype()) && !isFloat(element.dtype) && element.bits < 8)
    return {c.importer.as(where(abs(saturated(c[0], element) - c[0]) < 1, c[0], 0), element)};
  const bool saturates = isFloat(element.dtype) && c.flag("saturate", true);
  return {c.importer.as(saturates ? saturated(c[0], element) : c[0], element)};
}

/// A scale or a zero point as f32 that broadcasts: one number, one for each place along the axis, or one for
/// each block there.
Tensor parameter(const Call& c, size_t input) {
  if (input == 2 && !c.has(input)) return full({DType::f32, {}}, 0);
  const Tensor values = cast(c[input], DType::f32);
  if (values.count() == 1) return reshape(values, {});
  const int axis = c.axis(1);
  const int64_t block = checkRange("block_size", c.integer("block_size", 0), 0);
  if (block == 0) return along(c[0], axis, values);
  const int64_t size = c[0].size(axis);
  if (values.shape() != c[0].shape().with(axis, (size + block - 1) / block))
    throw InputError("{} is not one for each block of {} in {}", toString(values.shape()), block,
                     toString(c[0].shape()));
  return gather(values, map([&](Scalar place) { return place / real(block); }, counting(size)), axis);
}

Tensor quantized(Importer& importer, const Tensor& x, const Tensor& zero, const ElementType& element) {
  return importer.as(saturated(round(x) + zero, element), element);
}

Tensors quantize(const Call& c) {
  const int64_t stated = c.integer("output_dtype", 0);
  const ElementType& element =
      c.has(2) ? c.importer.elementOf(c[2]) : elementType(stated != 0 ? stated : elementType(DType::u8).code);
  const Tensor x = cast(c[0], DType::f32) / parameter(c, 1);
  if (!isFloat(element.dtype)) return {quantized(c.importer, x, parameter(c, 2), element)};
  const Tensor shifted = x + parameter(c, 2);
  return {c.importer.as(c.flag("saturate", true) ? saturated(shifted, element) : shifted, element)};
}

Tensors dequantize(const Call& c) {
  const int64_t stated = c.integer("output_dtype", 0);
  const Tensor y = (cast(c[0], DType::f32) - parameter(c, 2)) * parameter(c, 1);
  return {cast(y, stated != 0 ? elementType(stated).dtype : c[1].dtype())};
}

Tensors quantizeByRange(const Call& c) {
  const Tensor& x = c[0];
  const ElementType& byte = elementType(DType::u8);
  const Tensor low = reshape(minimum(min(x, allAxes(x.rank())), 0), {});
  const Tensor width = reshape(maximum(max(x, allAxes(x.rank())), 0), {}) - low;
  const Tensor scale = where(width, width / 255, 1);
  const Tensor zero = round(saturated(-low / scale, byte));
  return {quantized(c.importer, x / scale, zero, byte), scale, cast(zero, DType::u8)};
}

/// As products of floats, whose kernels are the fast ones. Each sums few enough terms to be exact.
Tensors integerProduct(const Call& c) {
  constexpr int64_t mostTerms = (int64_t{1} << 24) / 255 / 255;
  Site exact = *SiteScope::current();
  exact.productType = DType::f32;
  const SiteScope scope(exact);
  const auto centred = [&](size_t input) {
    const Tensor zero = c.has(input + 2) ? cast(c[input + 2], DType::f32) : full({DType::f32, {}}, 0);
    return cast(c[input], DType::f32) -
           (input == 0 && zero.rank() == 1 && zero.count() > 1 ? unsqueeze(zero, 1) : zero);
  };
  const Tensor a = centred(0);
  const Tensor b = centred(1);
  Tensor total = full({DType::i32, matmul(a, b).shape()}, 0);
  for (int64_t first = 0; first < checkRange("the inner size", a.size(-1), 0, 1 << 24); first += mostTerms) {
    const int64_t last = std::min(first + mostTerms, a.size(-1));
    total = total +
            cast(matmul(slice(a, -1, first, last), slice(b, b.rank() > 1 ? -2 : 0, first, last)), DType::i32);
  }
  return {total};
}

}  // namespace

Rules quantizationRules() {
  return {
      {"Cast", [](const Call& c) { return converted(c, elementType(c.integer("to"))); }},
      {"CastLike", [](const Call& c) { return converted(c, c.importer.elementOf(c[1])); }},
      {"DequantizeLinear", dequantize, 1},
      {"DynamicQuantizeLinear", quantizeByRange},
      {"MatMulInteger", integerProduct},
      {"QuantizeLinear", quantize, 1},
  };
}

}  // namespace trestle::onnx
