#include "graph/scalar.h"

#include <algorithm>
#include <utility>

#include "graph/error.h"

namespace trestle {
namespace {

thread_local ExprBuilder* innermost = nullptr;

bool needsFloat(Prim prim) { return prim >= Prim::divide && prim < Prim::quotient; }
bool needsInteger(Prim prim) { return prim >= Prim::quotient; }

Scalar record(Prim prim, Scalars args) { return ExprBuilder::current().apply(prim, std::move(args)); }

bool isInteger(Scalar value) {
  if (!value.isLiteral()) return !isFloat(value.type());
  const double literal = ExprBuilder::current().constantOf(value).value_or(0);
  return std::trunc(literal) == literal && std::isfinite(literal);
}

/// Literals adapt to the others, except that a fraction makes integers floats.
DType commonType(const Scalars& values) {
  std::optional<DType> type;
  for (const Scalar value : values) {
    if (!value.isLiteral()) type = type ? promote(*type, value.type()) : value.type();
  }
  return type && (isFloat(*type) || std::ranges::all_of(values, isInteger)) ? *type : DType::f32;
}

}  // namespace

DType Scalar::type() const { return isLiteral() ? DType::f32 : ExprBuilder::current().typeOf(*this); }
Scalar Scalar::to(DType dtype) const { return ExprBuilder::current().cast(*this, dtype); }

ExprBuilder::ExprBuilder() : outer_(std::exchange(innermost, this)) {}
ExprBuilder::~ExprBuilder() { innermost = outer_; }

ExprBuilder& ExprBuilder::current() {
  if (innermost == nullptr) throw InputError("Scalar arithmetic works only inside a formula given to map()");
  return *innermost;
}

DType ExprBuilder::typeOf(Scalar value) const { return expr_.code.at(value.id_).type; }

std::optional<double> ExprBuilder::constantOf(Scalar value) const {
  if (value.isLiteral()) return value.literal_;
  const Instr& instr = expr_.code.at(value.id_);
  if (instr.prim != Prim::constant) return std::nullopt;
  return isFloat(instr.type) ? instr.immediate.real : static_cast<double>(instr.immediate.integer);
}

Scalar ExprBuilder::add(const Instr& instr) {
  const auto isConstant = [&](int arg) { return expr_.code[arg].prim == Prim::constant; };
  const bool encodes = instr.prim == Prim::cast && isEncoded(static_cast<DType>(instr.immediate.integer));
  if (instr.arity() > 0 && instr.prim != Prim::reduce && !encodes &&
      std::all_of(instr.args.begin(), instr.args.begin() + instr.arity(), isConstant)) {
    const auto value = [&](int arg) { return expr_.code[instr.args[arg]].immediate; };
    return constant(evaluate(instr, expr_.code[instr.args[0]].type, value(0), value(1), value(2)),
                    instr.type);
  }
  const auto [entry, isNew] =
      known_.try_emplace({instr.prim, instr.type, instr.args, std::bit_cast<uint64_t>(instr.immediate.real),
                          instr.immediate.integer},
                         static_cast<int>(expr_.code.size()));
  if (isNew) expr_.code.push_back(instr);
  Scalar value;
  value.id_ = entry->second;
  return value;
}

Scalar ExprBuilder::constant(Number value, DType type) {
  if (type == DType::f32) value.real = static_cast<float>(value.real);
  return add({.prim = Prim::constant, .type = type, .immediate = value});
}

Scalar ExprBuilder::input(int number, DType dtype) {
  return add({.prim = Prim::input, .type = computeType(dtype), .immediate = {.integer = number}});
}

Scalar ExprBuilder::position(const Dims& weights) {
  if (std::ranges::all_of(weights, [](int64_t weight) { return weight == 0; }))
    return constant({}, DType::i64);
  const auto number = std::ranges::find(expr_.positions, weights) - expr_.positions.begin();
  if (number == std::ssize(expr_.positions)) expr_.positions.push_back(weights);
  return add({.prim = Prim::position, .type = DType::i64, .immediate = {.integer = number}});
}

Scalar ExprBuilder::cast(Scalar value, DType dtype) {
  if (value.isLiteral()) value = constant({.real = value.literal_}, DType::f64);
  if (typeOf(value) == dtype) return value;
  return add({Prim::cast, computeType(dtype), {value.id_}, {.integer = static_cast<int64_t>(dtype)}});
}

Scalar ExprBuilder::reduce(Prim combine, Scalar value) {
  return add({Prim::reduce, typeOf(value), {value.id_}, {.integer = static_cast<int64_t>(combine)}});
}

std::optional<Scalar> ExprBuilder::shortcut(Prim prim, const Scalars& args) const {
  const auto is = [&](int arg, double value) { return constantOf(args[arg]) == value; };
  if ((prim == Prim::add || prim == Prim::subtract) && is(1, 0)) return args[0];
  if ((prim == Prim::multiply || prim == Prim::divide || prim == Prim::quotient) && is(1, 1)) return args[0];
  if ((prim == Prim::add && is(0, 0)) || (prim == Prim::multiply && is(0, 1))) return args[1];
  if (prim == Prim::select && constantOf(args[0])) return args[is(0, 0) ? 2 : 1];
  return std::nullopt;
}

Scalar ExprBuilder::apply(Prim prim, Scalars args) {
  DType type = commonType(args);
  if (prim == Prim::select && !(args[1].isLiteral() && args[2].isLiteral())) {
    type = commonType({args[1], args[2]});
  }
  if (prim == Prim::select && args[0].type() != type) {
    // Converting the condition could turn 0.5 into 0, unless a comparison has made it 0 or 1.
    const Prim source = args[0].isLiteral() ? Prim::constant : expr_.code[args[0].id_].prim;
    if (source != Prim::less && source != Prim::lessEqual && source != Prim::equal) {
      args = {equal(args[0], 0), args[2], args[1]};
    }
  }
  if (needsFloat(prim) && !isFloat(type)) type = DType::f32;
  if (needsInteger(prim) && isFloat(type))
    throw InputError("{} needs integers, not {}", info(prim).name, toString(type));

  Instr instr{prim, type};
  for (size_t i = 0; i < args.size(); ++i) {
    args[i] = cast(args[i], type);
    instr.args[i] = args[i].id_;
  }
  const std::optional<Scalar> simpler = shortcut(prim, args);
  return simpler ? *simpler : add(instr);
}

Scalars ExprBuilder::splice(const Expr& expr, const Scalars& inputs, Substitute substitute) {
  Scalars values;
  for (const Instr& instr : expr.code) {
    const int64_t integer = instr.immediate.integer;
    Scalars args(instr.arity());
    for (size_t i = 0; i < args.size(); ++i) args[i] = values[instr.args[i]];
    if (const std::optional<Scalar> other = substitute != nullptr ? substitute(instr, args) : std::nullopt) {
      values.push_back(*other);
      continue;
    }
    switch (instr.prim) {
      case Prim::input: values.push_back(inputs[integer]); break;
      case Prim::constant: values.push_back(add(instr)); break;
      case Prim::position: values.push_back(position(expr.positions[integer])); break;
      case Prim::cast: values.push_back(cast(args[0], static_cast<DType>(integer))); break;
      case Prim::reduce: values.push_back(reduce(static_cast<Prim>(integer), args[0])); break;
      default: values.push_back(apply(instr.prim, args));
    }
  }
  return values;
}

ExprBuilder::Result ExprBuilder::finish(const Scalars& results) {
  std::vector<int> roots;
  for (const Scalar result : results)
    roots.push_back(result.isLiteral() ? cast(result, DType::f32).id_ : result.id_);

  std::vector<bool> live(expr_.code.size());
  for (const int root : roots) live[root] = true;
  for (size_t i = live.size(); i-- > 0;) {
    for (int a = 0; live[i] && a < expr_.code[i].arity(); ++a) live[expr_.code[i].args[a]] = true;
  }

  Result result;
  Expr& expr = result.expr;
  std::vector<int> renumbered(live.size());
  for (size_t i = 0; i < live.size(); ++i) {
    if (!live[i]) continue;
    Instr instr = expr_.code[i];
    int64_t& integer = instr.immediate.integer;
    for (int a = 0; a < instr.arity(); ++a) instr.args[a] = renumbered[instr.args[a]];
    if (instr.prim == Prim::input) {
      result.inputs.push_back(static_cast<int>(std::exchange(integer, expr.inputs++)));
    } else if (instr.prim == Prim::position) {
      expr.positions.push_back(expr_.positions[std::exchange(integer, std::ssize(expr.positions))]);
    }
    renumbered[i] = static_cast<int>(expr.code.size());
    expr.code.push_back(instr);
  }
  for (const int root : roots) expr.results.push_back(renumbered[root]);
  return result;
}

Scalar operator+(Scalar a, Scalar b) { return record(Prim::add, {a, b}); }
Scalar operator-(Scalar a, Scalar b) { return record(Prim::subtract, {a, b}); }
Scalar operator*(Scalar a, Scalar b) { return record(Prim::multiply, {a, b}); }
Scalar operator/(Scalar a, Scalar b) {
  return record(isFloat(commonType({a, b})) ? Prim::divide : Prim::quotient, {a, b});
}
Scalar operator%(Scalar a, Scalar b) { return record(Prim::remainder, {a, b}); }
Scalar operator-(Scalar a) { return isFloat(a.type()) ? record(Prim::negate, {a}) : 0 - a; }
Scalar operator<(Scalar a, Scalar b) { return record(Prim::less, {a, b}); }
Scalar operator<=(Scalar a, Scalar b) { return record(Prim::lessEqual, {a, b}); }
Scalar operator>(Scalar a, Scalar b) { return b < a; }
Scalar operator>=(Scalar a, Scalar b) { return b <= a; }
Scalar operator&(Scalar a, Scalar b) { return record(Prim::bitAnd, {a, b}); }
Scalar operator|(Scalar a, Scalar b) { return record(Prim::bitOr, {a, b}); }
Scalar operator^(Scalar a, Scalar b) { return record(Prim::bitXor, {a, b}); }
Scalar operator<<(Scalar a, Scalar b) { return record(Prim::shiftLeft, {a, b}); }
Scalar operator>>(Scalar a, Scalar b) { return record(Prim::shiftRight, {a, b}); }
Scalar equal(Scalar a, Scalar b) { return record(Prim::equal, {a, b}); }
Scalar select(Scalar condition, Scalar yes, Scalar no) { return record(Prim::select, {condition, yes, no}); }
Scalar maximum(Scalar a, Scalar b) { return record(Prim::maximum, {a, b}); }
Scalar minimum(Scalar a, Scalar b) { return record(Prim::minimum, {a, b}); }
Scalar pow(Scalar a, Scalar b) { return record(Prim::pow, {a, b}); }
Scalar abs(Scalar a) { return isFloat(a.type()) ? record(Prim::abs, {a}) : select(a < 0, -a, a); }
Scalar relu(Scalar a) { return record(Prim::relu, {a}); }
Scalar sqrt(Scalar a) { return record(Prim::sqrt, {a}); }
Scalar exp(Scalar a) { return record(Prim::exp, {a}); }
Scalar expm1(Scalar a) { return record(Prim::expm1, {a}); }
Scalar log(Scalar a) { return record(Prim::log, {a}); }
Scalar log1p(Scalar a) { return record(Prim::log1p, {a}); }
Scalar tanh(Scalar a) { return record(Prim::tanh, {a}); }
Scalar sigmoid(Scalar a) { return record(Prim::sigmoid, {a}); }
Scalar erf(Scalar a) { return record(Prim::erf, {a}); }
Scalar sin(Scalar a) { return record(Prim::sin, {a}); }
Scalar cos(Scalar a) { return record(Prim::cos, {a}); }
Scalar tan(Scalar a) { return record(Prim::tan, {a}); }
Scalar asin(Scalar a) { return record(Prim::asin, {a}); }
Scalar acos(Scalar a) { return record(Prim::acos, {a}); }
Scalar atan(Scalar a) { return record(Prim::atan, {a}); }
Scalar cbrt(Scalar a) { return record(Prim::cbrt, {a}); }
Scalar log2(Scalar a) { return record(Prim::log2, {a}); }
Scalar log10(Scalar a) { return record(Prim::log10, {a}); }
Scalar floor(Scalar a) { return record(Prim::floor, {a}); }
Scalar round(Scalar a) { return record(Prim::round, {a}); }

Scalar position(const Dims& weights) { return ExprBuilder::current().position(weights); }
Scalar indexAlong(int axis) { return position(Dims::filled(-axis, 0).with(0, 1)); }

}  // namespace trestle
