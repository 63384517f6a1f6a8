// Element-wise ops.
#include <array>
#include <numbers>

#include "convert/onnx/ops/ops.h"
#include "layers/activation.h"
#include "layers/layer.h"

namespace trestle::onnx {
namespace {

// Both branches of a select are differentiated, so each is kept from overflowing on the other's side.
Scalar elu(Scalar x, double alpha, double width = 1) {
  return select(x > 0, x, alpha * expm1(select(x > 0, 0, x) / width));
}
Scalar clamp(Scalar x, Scalar low, Scalar high) { return minimum(maximum(x, low), high); }
Scalar withSignOf(Scalar x, Scalar size) { return select(x < 0, -size, size); }
Scalar isInfinite(Scalar x) { return equal(abs(x), HUGE_VAL); }

constexpr auto functions = std::to_array<Activation>({
    {"Relu", {}, {}, [](Scalar x, double, double) { return isFloat(x.type()) ? relu(x) : maximum(x, 0); }},
    {"Tanh", {}, {}, [](Scalar x, double, double) { return tanh(x); }},
    {"Sigmoid", {}, {}, [](Scalar x, double, double) { return sigmoid(x); }},
    {"Softsign", {}, {}, [](Scalar x, double, double) { return x / (1 + abs(x)); }},
    {"Softplus", {}, {}, [](Scalar x, double, double) { return maximum(x, 0) + log1p(exp(-abs(x))); }},
    {"LeakyRelu", 0.01, {}, [](Scalar x, double a, double) { return select(x > 0, x, a * x); }},
    {"ThresholdedRelu", 1, {}, [](Scalar x, double a, double) { return select(x > a, x, 0); }},
    {"Elu", 1, {}, [](Scalar x, double a, double) { return elu(x, a); }},
    {"Celu", 1, {}, [](Scalar x, double a, double) { return elu(x, a, a); }},
    {"Swish", 1, {}, [](Scalar x, double a, double) { return x * sigmoid(a * x); }},
    {"HardSigmoid", 0.2, 0.5, [](Scalar x, double a, double b) { return clamp(a * x + b, 0, 1); }},
});

Tensors applyActivation(const Call& c) {
  const Activation& f = *std::ranges::find(functions, c.operation.type, &Activation::type);
  const double alpha = c.real("alpha", f.alpha.value_or(0));
  const double beta = c.real("beta", f.beta.value_or(0));
  return {map([&](Scalar x) { return f.formula(x, alpha, beta); }, c[0])};
}

struct Operands {
  const Call& call;
  Scalar x;
  Scalar y;
};
using In = const Operands&;

/// ONNX's integers divide towards zero; Scalar's do so only by positive numbers.
Scalar divide(In v) { return isFloat(v.x.type()) ? v.x / v.y : withSignOf(v.y, v.x / abs(v.y)); }

Scalar modulo(In v) {
  Scalar rest;
  if (isFloat(v.x.type())) {
    // In double, the product is exact for all but huge quotients.
    const Scalar size = abs(v.x).to(DType::f64);
    const Scalar unit = abs(v.y).to(DType::f64);
    rest = withSignOf(v.x, select(size < unit, size, size - floor(size / unit) * unit).to(v.x.type()));
  } else {
    rest = v.x % abs(v.y);
  }
  if (v.call.flag("fmod")) return rest;
  return select(equal(rest, 0), rest, select(equal(rest < 0, v.y < 0), rest, rest + v.y));
}

Scalar shift(In v) {
  const ElementType& element = v.call.importer.elementOf(v.call[0]);
  const Scalar inRange = (v.y >= 0) & (v.y < element.bits);
  if (v.call.choice("direction", {"LEFT", "RIGHT"}) == "LEFT") return select(inRange, v.x << v.y, 0);
  if (element.isSigned) return v.x >> select(inRange, v.y, element.bits - 1);
  // uint64 is held with a sign, whose copies must go.
  const Scalar kept =
      element.bits < 64 ? v.x >> v.y : (v.x >> v.y) & (-1 - (Scalar(-2).to(DType::i64) << (63 - v.y)));
  return select(inRange, kept, 0);
}

struct Function {
  std::string_view type;
  size_t arity;
  Scalar (*formula)(In operands);
  bool givesBool = false;
};

constexpr auto formulas = std::to_array<Function>({
    {"Abs", 1, [](In v) { return abs(v.x); }},
    {"Acos", 1, [](In v) { return acos(v.x); }},
    {"Acosh", 1, [](In v) { return log(v.x + sqrt(v.x - 1) * sqrt(v.x + 1)); }},
    {"Add", 2, [](In v) { return v.x + v.y; }},
    {"And", 2, [](In v) { return v.x & v.y; }},
    {"Asin", 1, [](In v) { return asin(v.x); }},
    {"Asinh", 1,
     [](In v) {
       const Scalar a = withSignOf(v.x, v.x);
       const Scalar small = minimum(a, 1e9);
       return withSignOf(v.x, log1p(a + a * (small / (1 + sqrt(1 + small * small)))));
     }},
    {"Atan", 1, [](In v) { return atan(v.x); }},
    {"Atanh", 1, [](In v) { return 0.5 * (log1p(v.x) - log1p(-v.x)); }},
    {"BitShift", 2, shift},
    {"BitwiseAnd", 2, [](In v) { return v.x & v.y; }},
    {"BitwiseNot", 1, [](In v) { return -1 - v.x.to(DType::i64); }},
    {"BitwiseOr", 2, [](In v) { return v.x | v.y; }},
    {"BitwiseXor", 2, [](In v) { return v.x ^ v.y; }},
    {"Ceil", 1, [](In v) { return -floor(-v.x); }},
    {"Cos", 1, [](In v) { return cos(v.x); }},
    {"Cosh", 1, [](In v) { return 0.5 * (exp(v.x) + exp(-v.x)); }},
    {"Div", 2, divide},
    {"Equal", 2, [](In v) { return equal(v.x, v.y); }, true},
    {"Erf", 1, [](In v) { return erf(v.x); }},
    {"Exp", 1, [](In v) { return exp(v.x); }},
    {"Expm1", 1, [](In v) { return expm1(v.x); }},
    {"Floor", 1, [](In v) { return floor(v.x); }},
    {"Greater", 2, [](In v) { return v.x > v.y; }, true},
    {"GreaterOrEqual", 2, [](In v) { return v.x >= v.y; }, true},
    {"HardSwish", 1, [](In v) { return v.x * clamp(v.x * (1.0 / 6) + 0.5, 0, 1); }},
    {"IsInf", 1,
     [](In v) {
       return isInfinite(v.x) * select(v.x > 0, real(v.call.integer("detect_positive", 1)),
                                       real(v.call.integer("detect_negative", 1)));
     },
     true},
    {"IsNaN", 1, [](In v) { return 1 - equal(v.x, v.x); }, true},
    {"Less", 2, [](In v) { return v.x < v.y; }, true},
    {"LessOrEqual", 2, [](In v) { return v.x <= v.y; }, true},
    {"Log", 1, [](In v) { return log(v.x); }},
    {"Log1p", 1, [](In v) { return log1p(v.x); }},
    {"Mod", 2, modulo},
    {"Mul", 2, [](In v) { return v.x * v.y; }},
    {"Neg", 1, [](In v) { return -v.x; }},
    {"Not", 1, [](In v) { return equal(v.x, 0); }},
    {"Or", 2, [](In v) { return v.x | v.y; }},
    {"PRelu", 2, [](In v) { return select(v.x > 0, v.x, v.x * v.y); }},
    {"Reciprocal", 1, [](In v) { return 1 / v.x; }},
    {"Round", 1, [](In v) { return round(v.x); }},
    {"Selu", 1,
     [](In v) { return v.call.real("gamma", 1.05070102) * elu(v.x, v.call.real("alpha", 1.67326319)); }},
    {"Shrink", 1,
     [](In v) {
       return select(abs(v.x) > v.call.real("lambd", 0.5), v.x - withSignOf(v.x, v.call.real("bias", 0) + 0 * v.x), 0);
     }},
    {"Sin", 1, [](In v) { return sin(v.x); }},
    {"Sinh", 1, [](In v) { return 0.5 * (expm1(v.x) - expm1(-v.x)); }},
    {"Sqrt", 1, [](In v) { return sqrt(v.x); }},
    {"Sub", 2, [](In v) { return v.x - v.y; }},
    {"SwiGLU", 2, [](In v) { return v.x * sigmoid(v.call.real("alpha", 1) * v.x) * v.y; }},
    {"Tan", 1, [](In v) { return tan(v.x); }},
    {"Xor", 2, [](In v) { return v.x ^ v.y; }},
});

Tensors applyFormula(const Call& c) {
  const Function& f = *std::ranges::find(formulas, c.operation.type, &Function::type);
  const Tensors operands{c[0], c[f.arity - 1]};
  TensorType type = commonType(operands);
  if (f.givesBool) type.dtype = DType::boolean;
  return {
      mapAll(type, operands, [&](const Scalars& values) { return f.formula({c, values[0], values[1]}); })};
}

Tensor combined(const Call& c, Scalar (*combine)(Scalar, Scalar)) {
  Tensor y = c.all()[0];
  for (size_t i = 1; i < c.inputs.size(); ++i) y = map(combine, y, c[i]);
  return y;
}

Tensor total(const Call& c) {
  return combined(c, [](Scalar a, Scalar b) { return a + b; });
}

Tensors power(const Call& c) {
  const TensorType type{c[0].dtype(), broadcastShapes(c[0].shape(), c[1].shape())};
  const std::optional<double> exponent = numberIn(c.importer, c[1]);
  if (exponent == 2) return {mapAs(type, [](Scalar x) { return x * x; }, c[0])};
  if (exponent == 3) return {mapAs(type, [](Scalar x) { return x * x * x; }, c[0])};
  if (isFloat(c[0].dtype()) || !isFloat(c[1].dtype())) return {cast(pow(c[0], c[1]), type.dtype)};
  return {cast(pow(cast(c[0], DType::f64), c[1]), type.dtype)};
}

Tensors limit(const Call& c) {
  Tensor y = c[0];
  // The lower limit goes first, so the upper wins where they cross. The gradient passes at the limits too.
  for (const size_t side : {1, 2}) {
    const char* older = side == 1 ? "min" : "max";
    if (!c.has(side) && !c.has(older)) continue;
    const Tensor bound = c.has(side) ? c[side] : full({y.dtype(), {}}, c.real(older, 0));
    y = mapAs(
        y.type(), [&](Scalar x, Scalar end) { return select(side == 1 ? x < end : x > end, end, x); }, y,
        bound);
  }
  return {y};
}

Tensor gelu(const Call& c) {
  const Tensor wide = cast(c[0], computeType(c[0].dtype()));
  return activate(c.choice("approximate", {"none", "tanh"}) == "tanh" ? "tanh_gelu" : "gelu", wide);
}

Tensors dropout(const Call& c) {
  const Tensor& x = c[0];
  const double ratio = c.has(1) ? c.number(1) : 0.5;
  if (!c.has(2) || c.number(2) == 0 || ratio == 0) return {x, full({DType::boolean, x.shape()}, 1)};
  Pass* pass = c.importer.pass;
  if (pass == nullptr) throw InputError("it draws random numbers; export the model for inference");
  if (!pass->training()) return {x, full({DType::boolean, x.shape()}, 1)};
  const Tensor kept = pass->uniform(x.shape()) >= ratio;
  return {where(kept, x / (1 - ratio), 0), kept};
}

}  // namespace

std::span<const Activation> activations() { return functions; }

Rules arithmeticRules() {
  Rules rules{
      {"Clip", limit, 1},
      {"Dropout", dropout, 1},
      {"GeGLU", [](const Call& c) -> Tensors { return {cast(gelu(c) * c[1], c[0].dtype())}; }},
      {"Gelu", [](const Call& c) -> Tensors { return {cast(gelu(c), c[0].dtype())}; }},
      {"Identity", [](const Call& c) -> Tensors { return {c[0]}; }},
      {"Max", [](const Call& c) -> Tensors { return {combined(c, maximum)}; }},
      {"Mean", [](const Call& c) -> Tensors { return {total(c) / std::ssize(c.inputs)}; }},
      {"Min", [](const Call& c) -> Tensors { return {combined(c, minimum)}; }},
      {"Mish", [](const Call& c) -> Tensors { return {activate("mish", c[0])}; }},
      {"Pow", power, 1},
      {"Sign", [](const Call& c) -> Tensors { return {sign(c[0])}; }},
      {"Sum", [](const Call& c) -> Tensors { return {total(c)}; }},
      {"Where", [](const Call& c) -> Tensors { return {where(c[0], c[1], c[2])}; }},
  };
  for (const Activation& function : functions) rules.push_back({function.type, applyActivation});
  for (const Function& function : formulas)
    rules.push_back({function.type, applyFormula, Rule::none, function.type == "PRelu"});
  return rules;
}

}  // namespace trestle::onnx
