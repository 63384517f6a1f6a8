// Casts, and quantisation. Bytes on a fixed grid keep their ops, among which the planner finds integer
// products.
#include "convert/onnx/ops/ops.h"
#include "graph/ops/codes.h"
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
  if (values.shape() != c[0].shape().with(axis, divideUp(size, block)))
    throw InputError("{} is not one for each block of {} in {}", toString(values.shape()), block,
                     toString(c[0].shape()));
  return gather(values, map([&](Scalar place) { return place / real(block); }, counting(size)), axis);
}

Tensor quantized(Importer& importer, const Tensor& x, const Tensor& zero, const ElementType& element) {
  return importer.as(saturated(round(x) + zero, element), element);
}

bool isBytes(const ElementType& element) { return element.bits == 8 && !isFloat(element.dtype); }

/// Whether the ops of graph/ops/codes.h take this scale.
bool isPlain(Importer& importer, const Tensor& scale) {
  if (scale.count() == 1) return numberIn(importer, scale).value_or(0) > 0;
  return squeeze(scale.shape()).size() == 1;
}

Tensor toCodes(Importer& importer, const Tensor& x, const Grid& grid, const ElementType& element) {
  if (isBytes(element) && isPlain(importer, grid.scale)) return quantizeLinear(x, grid, element.dtype);
  return quantized(importer, cast(x, DType::f32) / grid.scale, grid.zero, element);
}

Tensor fromCodes(Importer& importer, const Tensor& codes, const Grid& grid) {
  if (isBytes(importer.elementOf(codes)) && isPlain(importer, grid.scale))
    return dequantizeLinear({codes, grid});
  return (cast(codes, DType::f32) - grid.zero) * grid.scale;
}

Tensors quantize(const Call& c) {
  const int64_t stated = c.integer("output_dtype", 0);
  const ElementType& element =
      c.has(2) ? c.importer.elementOf(c[2]) : elementType(stated != 0 ? stated : elementType(DType::u8).code);
  if (!isFloat(element.dtype))
    return {toCodes(c.importer, c[0], {parameter(c, 1), parameter(c, 2)}, element)};
  const Tensor shifted = (cast(c[0], DType::f32) / parameter(c, 1)) + parameter(c, 2);
  return {c.importer.as(c.flag("saturate", true) ? saturated(shifted, element) : shifted, element)};
}

Tensors dequantize(const Call& c) {
  const int64_t stated = c.integer("output_dtype", 0);
  const Tensor y = fromCodes(c.importer, c[0], {parameter(c, 1), parameter(c, 2)});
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

/// A scale or a zero point of a product's operand: one number, one for each place along the axis, or as it
/// is.
Tensor parameterOf(const Call& c, size_t operand, size_t input, int axis) {
  if (!c.has(input)) return full({DType::f32, {}}, 0);
  const Tensor values = cast(c[input], DType::f32);
  if (values.count() == 1) return reshape(values, {});
  return values.rank() == 1 ? along(c[operand], checkAxis("a product", c[operand], axis), values) : values;
}

/// Its products are of f32, whatever the model's precision.
Site exactSite() {
  Site exact = *SiteScope::current();
  exact.productType = DType::f32;
  return exact;
}

/// An operand of MatMulInteger or ConvInteger, less its zero point.
Tensor centred(const Call& c, size_t operand, int axis) {
  return fromCodes(c.importer, c[operand],
                   {full({DType::f32, {}}, 1), parameterOf(c, operand, operand + 2, axis)});
}

/// In f32, a sum of this many products of bytes is exact.
constexpr int64_t mostTerms = (int64_t{1} << 24) / 255 / 255;

Tensors integerProduct(const Call& c) {
  const SiteScope scope(exactSite());
  const Tensor a = centred(c, 0, -2);
  const Tensor b = centred(c, 1, -1);
  Tensor total = full({DType::i32, matmul(a, b).shape()}, 0);
  for (int64_t first = 0; first < checkRange("the inner size", a.size(-1), 0, 1 << 24); first += mostTerms) {
    const int64_t last = std::min(first + mostTerms, a.size(-1));
    total = total +
            cast(matmul(slice(a, -1, first, last), slice(b, b.rank() > 1 ? -2 : 0, first, last)), DType::i32);
  }
  return {total};
}

Tensors integerConvolution(const Call& c) {
  const SiteScope scope(exactSite());
  Call plain = c;
  plain.inputs = {centred(c, 0, 1), centred(c, 1, 0)};
  const Tensor x = plain[0];
  const Tensor w = plain[1];
  const int64_t groups = checkRange("group", c.integer("group", 1), 1);
  Tensor total = full({DType::i32, rules().at("Conv").apply(plain)[0].shape()}, 0);
  const int64_t taps = checkRange("the window's size", w.shape().slice(2, w.rank()).count(), 1, mostTerms);
  const Tensor byGroup = reshape(x, {x.size(0), groups, w.size(1), -1});
  for (int64_t first = 0; first < w.size(1); first += mostTerms / taps) {
    const int64_t last = std::min(first + (mostTerms / taps), w.size(1));
    plain.inputs = {reshape(slice(byGroup, 2, first, last), x.shape().with(1, -1)), slice(w, 1, first, last)};
    total = total + cast(rules().at("Conv").apply(plain)[0], DType::i32);
  }
  return {total};
}

/// Where the sums of integers only become floats, as in a dynamically quantised model, they are that at once.
Tensors castOp(const Call& c) {
  const ElementType& element = elementType(c.integer("to"));
  const Operation* source = c.has(0) ? c.importer.producer(c.operation.inputs[0]) : nullptr;
  const bool isMatrix = source != nullptr && source->type == "MatMulInteger";
  if (element.dtype != DType::f32 || source == nullptr || (!isMatrix && source->type != "ConvInteger"))
    return converted(c, element);
  const SiteScope scope(exactSite());
  Call product(c.importer, *source);
  product.inputs = {centred(product, 0, isMatrix ? -2 : 1), centred(product, 1, isMatrix ? -1 : 0)};
  return rules().at(isMatrix ? "MatMul" : "Conv").apply(product);
}

/// QLinearConv and QLinearMatMul.
Tensors linearProduct(const Call& c) {
  const SiteScope scope(exactSite());
  const bool isMatrix = c.operation.type == "QLinearMatMul";
  const auto gridOf = [&](size_t operand, int axis) {
    return Grid{parameterOf(c, operand, operand + 1, axis), parameterOf(c, operand, operand + 2, axis)};
  };
  const Grid x = gridOf(0, isMatrix ? -2 : 1);
  const Grid w = gridOf(3, isMatrix ? -1 : 0);
  Call plain = c;
  plain.inputs = {fromCodes(c.importer, c[0], x), fromCodes(c.importer, c[3], w)};
  if (c.has(8)) plain.inputs.push_back(cast(c[8], DType::f32) * reshape(x.scale * w.scale, {-1}));
  const Tensor y = rules().at(isMatrix ? "MatMul" : "Conv").apply(plain)[0];
  const Grid result{cast(c[6], DType::f32), cast(c[7], DType::f32)};
  const ElementType& element = c.importer.elementOf(c[7]);
  if (!isBytes(element)) throw InputError("its result is {}, and must be int8 or uint8", element.name);
  return {toCodes(c.importer, y, result, element)};
}

}  // namespace

Rules quantizationRules() {
  return {
      {"Cast", castOp},
      {"CastLike", [](const Call& c) { return converted(c, c.importer.elementOf(c[1])); }},
      {"ConvInteger", integerConvolution},
      {"DequantizeLinear", dequantize, 1},
      {"DynamicQuantizeLinear", quantizeByRange},
      {"MatMulInteger", integerProduct},
      {"QLinearConv", linearProduct, 1},
      {"QLinearMatMul", linearProduct, 1},
      {"QuantizeLinear", quantize, 1},
  };
}

}  // namespace trestle::onnx
