// The body of a map as ONNX's element-wise ops, each on no larger a shape than its operands have.
#include <numbers>

#include "convert/onnx/writer.h"
#include "graph/error.h"
#include "graph/expr.h"

namespace trestle::onnx {
namespace {

struct Written {
  std::string name;
  Dims shape;
  /// For a comparison, its result before the cast from bool.
  std::string truth;
};

std::string_view counterpartOf(Prim prim) {
  using enum Prim;
  static const std::map<Prim, std::string_view> table{
      {abs, "Abs"},      {acos, "Acos"},         {add, "Add"},         {asin, "Asin"},
      {atan, "Atan"},    {bitAnd, "BitwiseAnd"}, {bitOr, "BitwiseOr"}, {bitXor, "BitwiseXor"},
      {cos, "Cos"},      {divide, "Div"},        {equal, "Equal"},     {erf, "Erf"},
      {exp, "Exp"},      {floor, "Floor"},       {less, "Less"},       {lessEqual, "LessOrEqual"},
      {log, "Log"},      {maximum, "Max"},       {minimum, "Min"},     {multiply, "Mul"},
      {negate, "Neg"},   {pow, "Pow"},           {quotient, "Div"},    {relu, "Relu"},
      {round, "Round"},  {sigmoid, "Sigmoid"},   {sin, "Sin"},         {sqrt, "Sqrt"},
      {subtract, "Sub"}, {tan, "Tan"},           {tanh, "Tanh"},
  };
  return table.contains(prim) ? table.at(prim) : "";
}

Written position(Writer& out, const Dims& weights, const Dims& domain) {
  Written sum;
  for (int axis = -weights.size(); axis < 0; ++axis) {
    if (weights[axis] == 0) continue;
    const Dims shape = Dims::filled(-axis, 1).with(0, domain[axis]);
    std::string term = out.add("Range", {out.integer(0), out.integer(domain[axis]), out.integer(1)});
    if (weights[axis] != 1) term = out.add("Mul", {term, out.integer(weights[axis])});
    if (axis != -1) term = out.add("Reshape", {term, out.list(shape)});
    sum = {sum.name.empty() ? term : out.add("Add", {sum.name, term}), broadcastShapes(sum.shape, shape)};
  }
  return sum.name.empty() ? Written{out.integer(0)} : sum;
}

std::string truthOf(Writer& out, const Written& x) {
  return x.truth.empty() ? out.add("Cast", {x.name}, {{"to", writtenType(DType::boolean).code}}) : x.truth;
}

/// For a primitive that ONNX has no op for.
std::string compose(Writer& out, const Instr& instr, const std::vector<Written>& args) {
  const std::string& a = args[0].name;
  const auto with = [&](const char* type, const std::string& x, double number) {
    return out.add(type, {x, out.number(number, instr.type)});
  };
  switch (instr.prim) {
    case Prim::select: return out.add("Where", {truthOf(out, args[0]), args[1].name, args[2].name});
    case Prim::remainder: return out.add("Mod", {a, args[1].name}, {{"fmod", int64_t{1}}});
    case Prim::expm1: return with("Sub", out.add("Exp", {a}), 1);
    case Prim::log1p: return out.add("Log", {with("Add", a, 1)});
    case Prim::log2: return with("Mul", out.add("Log", {a}), std::numbers::log2e);
    case Prim::log10: return with("Mul", out.add("Log", {a}), std::numbers::log10e);
    case Prim::cbrt: return out.add("Mul", {out.add("Sign", {a}), with("Pow", out.add("Abs", {a}), 1.0 / 3)});
    default:
      throw InputError("{} cannot be exported; random numbers, for one, need it", info(instr.prim).name);
  }
}

}  // namespace

std::string writeMap(Writer& out, const Node& node) {
  const Expr& body = node.attrs.expr("body");
  const auto& [dtype, domain] = node.types[0];
  std::vector<Written> values;
  for (const Instr& instr : body.code) {
    const int64_t integer = instr.immediate.integer;
    std::vector<Written> args;
    Writer::Names names;
    Written result;
    for (int i = 0; i < instr.arity(); ++i) {
      names.push_back(args.emplace_back(values[instr.args[i]]).name);
      result.shape = broadcastShapes(result.shape, args.back().shape);
    }
    if (instr.prim == Prim::input) {
      const Tensor& x = node.inputs[integer];
      const std::string name = out.nameOf(x);
      result = {out.cast(name, x.dtype(), instr.type), x.shape(), x.dtype() == DType::boolean ? name : ""};
    } else if (instr.prim == Prim::constant) {
      result.name = isFloat(instr.type) ? out.number(instr.immediate.real, instr.type)
                                        : out.cast(out.integer(integer), DType::i64, instr.type);
    } else if (instr.prim == Prim::position) {
      result = position(out, body.positions[integer], domain);
    } else if (instr.prim == Prim::cast) {
      const auto stored = static_cast<DType>(integer);
      result.name = out.cast(out.cast(names[0], body.code[instr.args[0]].type, stored), stored, instr.type);
    } else if (const std::string type(counterpartOf(instr.prim)); type.empty()) {
      result.name = compose(out, instr, args);
    } else if (instr.prim == Prim::less || instr.prim == Prim::lessEqual || instr.prim == Prim::equal) {
      result.truth = out.add(type, names);
      result.name = out.cast(result.truth, DType::boolean, instr.type);
    } else {
      result.name = out.add(type, names);
    }
    values.push_back(std::move(result));
  }
  const Written& last = values[body.results[0]];
  const std::string y = dtype == DType::boolean ? truthOf(out, last)
                                                : out.cast(last.name, body.code[body.results[0]].type, dtype);
  return last.shape == domain ? y : out.add("Expand", {y, out.list(domain)});
}

}  // namespace trestle::onnx
