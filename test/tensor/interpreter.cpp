// Runs tensor programs for the Python tests: one line of JSON in, and one out. A tensor is its dtype, its
// shape and its bytes in hex. Each step names an op, the numbers of its operands, and its settings.
#include <iostream>
#include <nlohmann/json.hpp>

#include "tensor/tensor.h"

namespace trestle {
namespace {

using nlohmann::json;

DType dtypeNamed(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(DType::u1); ++number) {
    if (toString(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  throw InputError("there is no dtype {}", name);
}

Dims dimsOf(const json& list) {
  Dims dims;
  for (const json& size : list) dims.push_back(size);
  return dims;
}

Tensor decode(const json& given) {
  const std::string hex = given["bytes"];
  const auto digit = [](char letter) { return letter <= '9' ? letter - '0' : letter - 'a' + 10; };
  std::vector<std::byte> bytes;
  for (size_t i = 0; i < hex.size(); i += 2)
    bytes.push_back(static_cast<std::byte>((digit(hex[i]) * 16) + digit(hex[i + 1])));
  const Tensor x = tensor(Array({dtypeNamed(given["dtype"]), dimsOf(given["shape"])}, bytes));
  return x.requireGrad(given.value("grad", false));
}

json encode(const Tensor& x) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string hex;
  const Array values = toArray(x);
  for (const std::byte byte : values.bytes())
    hex += {digits[static_cast<int>(byte) / 16], digits[static_cast<int>(byte) % 16]};
  return {{"dtype", toString(x.dtype())},
          {"shape", std::vector(x.shape().begin(), x.shape().end())},
          {"bytes", hex}};
}

using Unary = Tensor (*)(const Tensor&);
using Binary = std::function<Tensor(const Term&, const Term&)>;

const std::map<std::string, Unary> unaries{{
    "neg",
    operator- },
    {"square", square},
    {"cube", cube},
    {"sqrt", sqrt},
    {"cbrt", cbrt},
    {"exp", exp},
    {"expm1", expm1},
    {"log", log},
    {"log1p", log1p},
    {"log2", log2},
    {"log10", log10},
    {"sin", sin},
    {"cos", cos},
    {"tan", tan},
    {"cot", cot},
    {"asin", asin},
    {"acos", acos},
    {"atan", atan},
    {"acot", acot},
    {"tanh", tanh},
    {"sigmoid", sigmoid},
    {"erf", erf},
    {"abs", abs},
    {"sign", sign},
    {"relu", relu},
    {"floor", floor},
    {"ceil", ceil},
    {"round", round},
    {"copy", copy},
    {"softmax", softmax},
};

const std::map<std::string, Binary> binaries{
    {"add", std::plus()},
    {"sub", std::minus()},
    {"mul", std::multiplies()},
    {"div", std::divides()},
    {"eq", std::equal_to()},
    {"ne", std::not_equal_to()},
    {"lt", std::less()},
    {"le", std::less_equal()},
    {"gt", std::greater()},
    {"ge", std::greater_equal()},
    {"pow", [](const Term& a, const Term& b) { return pow(a, b); }},
    {"maximum", [](const Term& a, const Term& b) { return maximum(a, b); }},
    {"minimum", [](const Term& a, const Term& b) { return minimum(a, b); }},
};

/// An operand is the number of a tensor, or a list that holds a literal.
struct Machine {
  Tensors values;

  Term term(const json& operand) const {
    if (!operand.is_array()) return values.at(operand);
    return operand[0].is_number_float() ? Term(operand[0].get<double>()) : Term(operand[0].get<int64_t>());
  }

  Index index(const json& given) const {
    const auto end = [&](int which) {
      return given[which].is_null() ? std::optional<int64_t>() : given[which].get<int64_t>();
    };
    if (given.is_array()) return Slice{end(0), end(1), given[2]};
    if (given.is_object()) return values.at(given["tensor"]);
    if (given.is_string()) return ellipsis;
    return given.is_null() ? Index(newAxis) : Index(given.get<int64_t>());
  }

  std::vector<Index> indices(const json& list) const {
    std::vector<Index> all;
    for (const json& given : list) all.push_back(index(given));
    return all;
  }

  Tensor change(const std::string& op, const Tensor& x, const Term& y, const json& settings) const {
    if (op == "set") assign(x, indices(settings), y);
    if (op == "iadd") x += y;
    if (op == "imul") x *= y;
    return copy(x);
  }

  static Tensor alongAxes(const std::string& op, const Tensor& x, const json& settings) {
    if (op == "cumsum") return cumsum(x, settings[0]);
    if (op == "argmax") return argmax(x, settings[0]);
    if (op == "argmin") return argmin(x, settings[0]);
    if (op == "sort") return sort(x, settings[0], settings[1]).values;
    if (op == "argsort") return argsort(x, settings[0], settings[1]);
    if (op == "topk") return topK(x, settings[1], settings[0]).values;
    if (op == "unsqueeze") return unsqueeze(x, settings[0]);
    const Dims axes = dimsOf(settings[0]);
    if (op == "reshape") return reshape(x, axes);
    if (op == "permute") return permute(x, axes);
    if (op == "expand") return expand(x, axes);
    if (op == "sum") return x.sum(axes, settings[1]);
    if (op == "mean") return x.mean(axes, settings[1]);
    if (op == "max") return x.max(axes, settings[1]);
    if (op == "min") return x.min(axes, settings[1]);
    if (op == "var") return x.var(axes, settings[1]);
    throw InputError("there is no op {}", op);
  }

  Tensor step(const std::string& op, const json& in, const json& settings) const {
    if (binaries.contains(op)) return binaries.at(op)(term(in[0]), term(in[1]));
    const Tensor& x = values.at(in[0]);
    if (unaries.contains(op)) return unaries.at(op)(x);
    if (op == "where") return where(x, term(in[1]), term(in[2]));
    if (op == "clip") return clip(x, term(in[1]), term(in[2]));
    if (op == "matmul") return matmul(x, values.at(in[1]));
    if (op == "concat") return concat({x, values.at(in[1])}, settings[0]);
    if (op == "stack") return stack({x, values.at(in[1])}, settings[0]);
    if (op == "cast") return cast(x, dtypeNamed(settings[0]));
    if (op == "squeeze") return squeeze(x);
    if (op == "detach") return x.detach();
    if (op == "index") return subscript(x, indices(settings));
    return in.size() == 2 ? change(op, x, term(in[1]), settings) : alongAxes(op, x, settings);
  }
};

/// Every value; then, if there is a loss, its gradients; then those of the sum of their squares, for order 2.
Tensors run(const json& program, const Tensors& inputs) {
  Machine machine{inputs};
  for (const json& step : program["steps"]) machine.values.push_back(machine.step(step[0], step[1], step[2]));
  Tensors results;
  for (size_t i = inputs.size(); i < machine.values.size(); ++i)
    results.push_back(machine.values[i].detach());
  Tensors leaves;
  std::ranges::copy_if(inputs, std::back_inserter(leaves), &Tensor::requiresGrad);
  const int order = program.value("order", 0);
  Tensor loss = order > 0 ? machine.values.back() : Tensor();
  for (int pass = 1; pass <= order; ++pass) {
    const Tensors slopes = grad({loss}, leaves, {.createGraph = pass < order});
    loss = zeros({});
    for (const Tensor& slope : slopes) {
      results.push_back(slope.detach());
      if (pass < order) loss = loss + square(slope).sum();
    }
  }
  return results;
}

json answer(const json& program) {
  const EngineScope scope(program["engine"].get<std::string>());
  Tensors inputs;
  for (const json& input : program["inputs"]) inputs.push_back(decode(input));
  const Compiled compiled([&](const Tensors& arguments) { return run(program, arguments); });
  json results = json::array();
  for (const Tensor& result : program.value("compile", false) ? compiled(inputs) : run(program, inputs))
    results.push_back(encode(result));
  return {{"results", results}};
}

}  // namespace
}  // namespace trestle

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << trestle::answer(nlohmann::json::parse(line)) << '\n' << std::flush;
    } catch (const std::exception& error) {
      std::cout << "error: " << error.what() << '\n' << std::flush;
    }
  }
}
