#include <numbers>

#include "graph/scalar.h"

namespace trestle {
namespace {

/// g times the derivative of y = prim(a, b, c) with respect to argument `arg`. Where it can, a rule uses y
/// and not a: an activation's output is kept for the next layer anyway, so its input need not be stored.
std::optional<Scalar> chain(Prim prim, int arg, Scalar g, Scalar y, const std::array<Scalar, 3>& args) {
  const auto [a, b, c] = args;
  const Scalar self = args[arg];
  const Scalar other = arg == 0 ? b : a;
  switch (prim) {
    case Prim::cast:
    case Prim::add: return g;
    case Prim::subtract: return arg == 0 ? g : -g;
    case Prim::multiply: return g * other;
    case Prim::maximum: return select(other < self, g, select(equal(a, b), g * 0.5, 0));
    case Prim::minimum: return select(self < other, g, select(equal(a, b), g * 0.5, 0));
    case Prim::select:
      if (arg == 0) return std::nullopt;
      return arg == 1 ? select(a, g, 0) : select(a, 0, g);
    case Prim::divide: return arg == 0 ? g / b : -g * y / b;
    case Prim::pow:
      return arg == 0 ? select(equal(b, 0), 0, g * b * pow(a, b - 1))
                      : select(equal(a, 0), 0, g * y * log(a));
    case Prim::negate: return -g;
    case Prim::abs: return g * ((a > 0) - (a < 0));
    case Prim::relu: return select(y <= 0, 0, g);
    case Prim::sqrt: return g * 0.5 / y;
    case Prim::exp: return g * y;
    case Prim::expm1: return g * (y + 1);
    case Prim::log: return g / a;
    case Prim::log1p: return g / (1 + a);
    case Prim::tanh: return g * (1 - y * y);
    case Prim::sigmoid: return g * y * (1 - y);
    case Prim::erf: return g * (2 * std::numbers::inv_sqrtpi) * exp(-(a * a));
    case Prim::sin: return g * cos(a);
    case Prim::cos: return -g * sin(a);
    case Prim::tan: return g * (1 + y * y);
    case Prim::asin: return g / sqrt((1 - a) * (1 + a));
    case Prim::acos: return -g / sqrt((1 - a) * (1 + a));
    case Prim::atan: return g / (1 + a * a);
    case Prim::cbrt: return g / (3 * y * y);
    case Prim::log2: return g / (a * std::numbers::ln2);
    case Prim::log10: return g / (a * std::numbers::ln10);
    default: return std::nullopt;
  }
}

}  // namespace

std::vector<std::optional<Scalar>> derivatives(const Expr& expr, const Scalars& inputs, Scalar result,
                                               Scalar upstream) {
  Scalars values = ExprBuilder::current().splice(expr, inputs);
  values[expr.results[0]] = result;
  return derivatives(expr, values, {std::optional(upstream)});
}

std::vector<std::optional<Scalar>> derivatives(const Expr& expr, const Scalars& values,
                                               const std::vector<std::optional<Scalar>>& upstream) {
  std::vector<std::optional<Scalar>> adjoints(values.size());
  const auto accumulate = [&](int instruction, const std::optional<Scalar>& term) {
    std::optional<Scalar>& sum = adjoints[instruction];
    if (term) sum = sum ? *sum + *term : *term;
  };
  for (size_t i = 0; i < upstream.size(); ++i) accumulate(expr.results[i], upstream[i]);

  std::vector<std::optional<Scalar>> found(expr.inputs);
  for (size_t i = values.size(); i-- > 0;) {
    const Instr& instr = expr.code[i];
    const std::optional<Scalar> adjoint = adjoints[i];
    if (!adjoint || !isFloat(instr.type)) continue;
    if (instr.prim == Prim::input) found[instr.immediate.integer] = adjoint;
    const std::array args{values[instr.args[0]], values[instr.args[1]], values[instr.args[2]]};
    for (int arg = 0; arg < instr.arity(); ++arg)
      accumulate(instr.args[arg], chain(instr.prim, arg, *adjoint, values[i], args));
  }
  return found;
}

}  // namespace trestle
