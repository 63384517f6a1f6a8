// The body of an element-wise op: a short straight-line program over scalars.
#pragma once

#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace trestle {

// Each primitive's formula is written once, here: as C++ for the host and as text for generated kernels.
// a, b, c and the result share one type T. A comparison gives 0 or 1. NaNs propagate.
// clang-format off
#define TRESTLE_NUMBER_PRIMITIVES(X)                       \
  X(add,        2, a + b)                                  \
  X(subtract,   2, a - b)                                  \
  X(multiply,   2, a * b)                                  \
  X(maximum,    2, a > b || a != a ? a : b)                \
  X(minimum,    2, a < b || a != a ? a : b)                \
  X(less,       2, a < b ? (T)1 : (T)0)                    \
  X(lessEqual,  2, a <= b ? (T)1 : (T)0)                   \
  X(equal,      2, a == b ? (T)1 : (T)0)                   \
  X(select,     3, a != (T)0 ? b : c)
#define TRESTLE_FLOAT_PRIMITIVES(X)                        \
  X(divide,     2, a / b)                                  \
  X(pow,        2, pow(a, b))                              \
  X(negate,     1, -a)                                     \
  X(abs,        1, fabs(a))                                \
  X(relu,       1, a < (T)0 ? (T)0 : a)                    \
  X(sqrt,       1, sqrt(a))                                \
  X(exp,        1, exp(a))                                 \
  X(expm1,      1, expm1(a))                               \
  X(log,        1, log(a))                                 \
  X(log1p,      1, log1p(a))                               \
  X(tanh,       1, tanh(a))                                \
  X(sigmoid,    1, (T)1 / ((T)1 + exp(-a)))                \
  X(erf,        1, erf(a))                                 \
  X(sin,        1, sin(a))                                 \
  X(cos,        1, cos(a))                                 \
  TRESTLE_DERIVED_PRIMITIVES(X)
// An engine may do without these; see graph/encodings.h.
#define TRESTLE_DERIVED_PRIMITIVES(X)                      \
  X(tan,        1, tan(a))                                 \
  X(asin,       1, asin(a))                                \
  X(acos,       1, acos(a))                                \
  X(atan,       1, atan(a))                                \
  X(cbrt,       1, cbrt(a))                                \
  X(log2,       1, log2(a))                                \
  X(log10,      1, log10(a))                               \
  X(floor,      1, floor(a))                               \
  X(round,      1, rint(a))
#define TRESTLE_INTEGER_PRIMITIVES(X)                      \
  X(quotient,   2, b > (T)0 ? a / b : (T)0)                \
  X(remainder,  2, b > (T)0 ? a % b : (T)0)                \
  X(bitAnd,     2, a & b)                                  \
  X(bitOr,      2, a | b)                                  \
  X(bitXor,     2, a ^ b)                                  \
  X(shiftLeft,  2, a << (b & (T)(8 * sizeof(T) - 1)))      \
  X(shiftRight, 2, a >> (b & (T)(8 * sizeof(T) - 1)))
#define TRESTLE_PRIMITIVES(X) \
  TRESTLE_NUMBER_PRIMITIVES(X) TRESTLE_FLOAT_PRIMITIVES(X) TRESTLE_INTEGER_PRIMITIVES(X)
// clang-format on

enum class Prim : uint8_t {
  input,     ///< The element of input number `integer`, widened to its compute type.
  constant,  ///< `real` or `integer`, by type.
  position,  ///< i64: the dot product of the element's index with Expr::positions[integer].
  cast,      ///< Converts to DType(integer), rounding or wrapping as storing would, then widens again.
  reduce,    ///< Combines over the reduced axes with Prim(integer). Only in a fused loop's body.
#define X(name, arity, formula) name,
  TRESTLE_PRIMITIVES(X)
#undef X
};

struct PrimInfo {
  std::string_view name;
  int arity;
  /// Empty for the five above.
  std::string_view formula;
};
const PrimInfo& info(Prim prim);
inline bool isDerived(Prim prim) { return prim >= Prim::tan && prim <= Prim::round; }

/// The formulas as functions: primitives::add(a, b, c). Arguments past the arity are ignored.
namespace primitives {
#define X(name, arity, formula)                                                                            \
  template <class T>                                                                                       \
  inline T name(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {                                         \
    using std::pow, std::fabs, std::sqrt, std::exp, std::expm1, std::log, std::log1p, std::tanh, std::erf, \
        std::sin, std::cos, std::tan, std::asin, std::acos, std::atan, std::cbrt, std::log2, std::log10,   \
        std::floor, std::rint;                                                                             \
    return formula;                                                                                        \
  }
TRESTLE_PRIMITIVES(X)  // NOLINT
#undef X
}  // namespace primitives

/// A scalar on the host. Its type says which member counts.
struct Number {
  double real = 0;
  int64_t integer = 0;
};

struct Instr {
  Prim prim = Prim::constant;
  /// f32, f64, i64 or u32. Arguments have this type too, except a cast's.
  DType type = DType::f32;
  /// Earlier instructions, as many as the arity.
  std::array<int, 3> args{};
  Number immediate;

  int arity() const { return info(prim).arity; }
};

struct Expr {
  std::vector<Instr> code;
  /// The instruction that gives each output; storing converts it to the output's dtype.
  std::vector<int> results;
  /// Aligned with the domain on the right, and 0 on its axes of size 1.
  std::vector<Dims> positions;
  /// How many inputs there are. Each is read by one instruction; in a recurrence, perhaps by none.
  int inputs = 0;
};

/// Complete and exact: two bodies with the same text compute the same thing.
std::string toString(const Expr& expr);

/// Applies a cast or a formula on the host, floats in double. `from` is the type of its arguments.
Number evaluate(const Instr& instr, DType from, Number a, Number b = {}, Number c = {});
/// Where a reduction with add, maximum or minimum starts.
Number identity(Prim combine, DType type);

}  // namespace trestle
