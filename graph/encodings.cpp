#include "graph/encodings.h"

#include <numbers>

namespace trestle {
namespace {

/// A sign, an exponent and a mantissa, with subnormals.
struct Minifloat {
  int exponentBits;
  int mantissaBits;
  /// Codes without the sign: of the largest finite value, of what larger values become, and of a NaN.
  double largest;
  double overflow;
  double nan;

  double sign() const { return std::ldexp(1, exponentBits + mantissaBits); }
  double codesPerOctave() const { return std::ldexp(1, mantissaBits); }
  /// The smallest subnormal.
  double unit() const { return std::ldexp(1, 2 - (1 << (exponentBits - 1)) - mantissaBits); }
};

Minifloat formatOf(DType dtype) {
  if (dtype == DType::f16) return {5, 10, 0x7bff, 0x7c00, 0x7e00};
  if (dtype == DType::f8e4m3) return {4, 3, 0x7e, 0x7f, 0x7f};
  if (dtype == DType::f8e5m2) return {5, 2, 0x7b, 0x7c, 0x7e};
  return {2, 1, 7, 7, 0};
}

Scalar hasSignBit(Scalar x) { return select(equal(x, 0), 1 / x, x) < 0; }

Scalar decodeFloat(Scalar code, const Minifloat& format) {
  const Scalar size = code & (format.sign() - 1);
  const Scalar octave = maximum((size >> format.mantissaBits) - 1, 0);
  Scalar value = ((size - octave * format.codesPerOctave()) << octave).to(DType::f32) * format.unit();
  if (format.overflow > format.largest) value = select(size > format.largest, NAN, value);
  if (format.nan > format.overflow) value = select(equal(size, format.overflow), HUGE_VAL, value);
  return select(code & format.sign(), -value, value);
}

Scalar encodeFloat(Scalar value, const Minifloat& format) {
  // In units, halved until it is below two octaves' worth of codes. A mantissa that rounds up carries by
  // itself.
  Scalar size = abs(value) * (1 / format.unit());
  Scalar skipped = Scalar(0).to(value.type());
  for (int octaves = 1 << (format.exponentBits - 1); octaves > 0; octaves /= 2) {
    const Scalar large = size >= std::ldexp(format.codesPerOctave(), octaves);
    size = select(large, size * std::ldexp(1, -octaves), size);
    skipped = skipped + large * (octaves * format.codesPerOctave());
  }
  const Scalar code =
      select(equal(value, value), minimum(skipped + round(size), format.overflow), format.nan);
  return (code + hasSignBit(value) * format.sign()).to(DType::i64);
}

int bitsOf(DType dtype) { return 8 / info(dtype).blockElements; }

/// Large values are whole already, and a zero keeps its sign.
Scalar floorOf(Scalar a) {
  const Scalar cut = a.to(DType::i64).to(a.type());
  return select((abs(a) < 0x1p52) * (1 - equal(cut, a)), cut - (cut > a), a);
}

Scalar roundOf(Scalar a) {
  const Scalar below = floorOf(abs(a));
  const Scalar rest = abs(a) - below;
  const Scalar isOdd = (below.to(DType::i64) & 1).to(a.type());
  const Scalar size = below + select(equal(rest, 0.5), isOdd, rest > 0.5);
  return select(hasSignBit(a), -size, size);
}

/// Each round adds the tangent of the error, which cubes it; the estimate is within 0.005.
Scalar atanOf(Scalar a) {
  const Scalar isSteep = abs(a) > 1;
  const Scalar slope = select(isSteep, 1 / a, a);
  Scalar angle = slope / (1 + 0.28 * slope * slope);
  for (int pass = 0; pass < 2; ++pass)
    angle = angle + (slope * cos(angle) - sin(angle)) / (cos(angle) + slope * sin(angle));
  return select(isSteep, select(a < 0, -std::numbers::pi / 2 - angle, std::numbers::pi / 2 - angle), angle);
}

/// The power's exponent is not exactly a third, which one step of Newton's method repairs.
Scalar cbrtOf(Scalar a) {
  const Scalar estimate = pow(abs(a), 1.0 / 3);
  const Scalar size = estimate + (abs(a) / estimate / estimate - estimate) / 3;
  return select(equal(size, size), select(a < 0, -size, size), a);
}

/// Exact for whole powers of the base, even if `pow` is off by a place or two.
Scalar logOf(Scalar a, double base) {
  const Scalar estimate = log(a) * (1 / std::log(base));
  const Scalar whole = floorOf(estimate + 0.5);
  const double slack = a.type() == DType::f64 ? 0x1p-51 : 0x1p-22;
  return select(abs(pow(base, whole) - a) < slack * a * minimum(abs(whole), 1), whole, estimate);
}

}  // namespace

const Op encodeOp{.name = "encode"};

bool isEncodable(DType from, DType to) {
  return isFloat(from) && !isEncoded(from) && computeType(from) == DType::f32 &&
         (to == DType::f8e4m3 || to == DType::f8e5m2);
}

Scalar decode(Scalar code, DType dtype) {
  if (isFloat(dtype)) return decodeFloat(code, formatOf(dtype));
  return dtype == DType::i2 ? (code ^ 2) - 2 : code;
}

Scalar encode(Scalar value, DType dtype) {
  if (isFloat(dtype))
    return encodeFloat(isFloat(value.type()) ? value : value.to(DType::f32), formatOf(dtype));
  if (dtype == DType::boolean) return (1 - equal(value, 0)).to(DType::i64);
  return value.to(DType::i64) & ((1 << bitsOf(dtype)) - 1);
}

Scalar define(Prim prim, Scalar a) {
  switch (prim) {
    case Prim::tan: return sin(a) / cos(a);
    case Prim::asin: return atanOf(a / sqrt((1 - a) * (1 + a)));
    case Prim::acos: return 2 * atanOf(sqrt((1 - a) / (1 + a)));
    case Prim::atan: return atanOf(a);
    case Prim::cbrt: return cbrtOf(a);
    case Prim::log2: return logOf(a, 2);
    case Prim::log10: return logOf(a, 10);
    case Prim::floor: return floorOf(a);
    default: return roundOf(a);
  }
}

}  // namespace trestle
