// Element-wise functions of tensors and numbers: the promotion rules, and the four operators.
#include <unordered_map>

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/per_thread.h"

namespace trestle {
namespace {

using Body = Scalar (*)(const Scalars&);
constexpr size_t mostTerms = 3;

int kindOf(DType dtype) {
  if (isFloat(dtype)) return 2;
  return dtype == DType::boolean ? 0 : 1;
}

DType commonDtype(std::span<const Term> terms) {
  std::optional<DType> ofTensors;
  DType ofNumbers = DType::boolean;
  for (const Term& term : terms) {
    if (term.tensor == nullptr) {
      ofNumbers = promote(ofNumbers, term.dtype);
    } else {
      ofTensors = arithmeticType(promote(ofTensors.value_or(term.dtype), term.dtype));
    }
  }
  return ofTensors && kindOf(*ofTensors) >= kindOf(ofNumbers) ? *ofTensors : ofNumbers;
}

/// The number in the compute type of `dtype`.
Number numberFor(const Term& term, DType dtype, Gives gives) {
  if (dtype == DType::u32) return {.integer = static_cast<uint32_t>(term.number.integer)};
  if (!isFloat(dtype)) return {.integer = term.number.integer};
  if (gives != Gives::truth) return {.real = term.number.real};
  // A bf16 that was set to 0.1 is equal to 0.1.
  return visit(dtype,
               [&]<class T>(T) { return Number{.real = convert<double>(convert<T>(term.number.real))}; });
}

Scalar call(Body formula, Gives gives, DType compute, Scalars values) {
  for (size_t i = gives == Gives::chosen ? 1 : 0; i < values.size(); ++i) values[i] = values[i].to(compute);
  return formula(values);
}

/// Recording a body takes longer than running it on a small tensor.
const Attrs& cachedBody(Body formula, Gives gives, DType compute, std::span<const Tensor> inputs) {
  struct Bodies : std::unordered_map<uint64_t, Attrs> {};
  auto& bodies = perThread<Bodies>();
  // Addresses leave the top byte free, for four compute types of two bits each.
  const auto bitsOf = [](DType dtype) -> uint64_t {
    const DType type = computeType(dtype);
    return (isFloat(type) ? 0U : 2U) + (byteSize(type, 1) == 8 ? 1U : 0U);
  };
  uint64_t types = bitsOf(compute);
  for (const Tensor& input : inputs) types = (types << 2U) | bitsOf(input.dtype());
  Attrs& attrs = bodies[(reinterpret_cast<uintptr_t>(formula) << 8U) | types];
  if (!attrs.entries().empty()) return attrs;
  ExprBuilder builder;
  Scalars values;
  for (const Tensor& input : inputs)
    values.push_back(builder.input(static_cast<int>(values.size()), input.dtype()));
  auto [body, used] = builder.finish({call(formula, gives, compute, values)});
  if (used.size() != inputs.size()) throw InputError("elementwise: the formula must use all its arguments");
  return attrs = {{"body", std::make_shared<const Expr>(std::move(body))}};
}

}  // namespace

Tensor elementwise(Body formula, Gives gives, std::initializer_list<Term> terms) {
  const Term* first = std::ranges::find_if(terms, &Term::tensor);
  if (first == terms.end() || terms.size() > mostTerms)
    throw InputError("an element-wise function takes one to {} operands, of which one must be a tensor",
                     mostTerms);
  DType dtype = commonDtype({terms.begin() + (gives == Gives::chosen ? 1 : 0), terms.end()});
  if (gives == Gives::real && !isFloat(dtype)) dtype = DType::f32;
  if (gives == Gives::truth && dtype == DType::u32) dtype = DType::i64;  // So that -1 does not wrap.
  const DType compute = computeType(dtype);
  TensorType type{gives == Gives::truth ? DType::boolean : dtype, first->tensor->shape()};
  bool now = true;
  for (const Term& term : terms) {
    if (term.tensor == nullptr) continue;
    if (term.tensor->shape() != type.shape) type.shape = broadcastShapes(type.shape, term.tensor->shape());
    now = now && term.tensor->hasValues();
  }

  if (now) {
    std::array<Tensor, mostTerms> all;
    size_t count = 0;
    for (const Term& term : terms) {
      all[count++] = term.tensor != nullptr
                         ? *term.tensor
                         : numberBeside(*first->tensor, numberFor(term, dtype, gives), compute);
    }
    const std::span<const Tensor> inputs(all.data(), count);
    return std::move(runNow(mapOp, inputs, cachedBody(formula, gives, compute, inputs), {&type, 1})[0]);
  }
  Tensors inputs;
  for (const Term& term : terms) inputs.push_back(*(term.tensor != nullptr ? term : *first).tensor);
  return mapAll(type, inputs, [&](Scalars values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const Term& term = terms.begin()[i];
      if (term.tensor == nullptr)
        values[i] = ExprBuilder::current().constant(numberFor(term, dtype, gives), compute);
    }
    return call(formula, gives, compute, values);
  });
}

Tensor operator+(const Term& a, const Term& b) {
  return elementwise([](const Scalars& x) { return x[0] + x[1]; }, Gives::same, {a, b});
}

Tensor operator-(const Term& a, const Term& b) {
  if (a.dtype == DType::boolean && b.dtype == DType::boolean)
    throw InputError("bool cannot be subtracted from bool; use ^, or cast first");
  return elementwise([](const Scalars& x) { return x[0] - x[1]; }, Gives::same, {a, b});
}

Tensor operator*(const Term& a, const Term& b) {
  return elementwise([](const Scalars& x) { return x[0] * x[1]; }, Gives::same, {a, b});
}

Tensor operator/(const Term& a, const Term& b) {
  return elementwise([](const Scalars& x) { return x[0] / x[1]; }, Gives::real, {a, b});
}

Tensor operator-(const Tensor& x) {
  if (x.dtype() == DType::boolean) throw InputError("bool cannot be negated; use ~, or cast first");
  return elementwise([](const Scalars& x) { return -x[0]; }, Gives::same, {x});
}

}  // namespace trestle
