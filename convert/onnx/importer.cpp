#include "convert/onnx/importer.h"

#include <cstring>
#include <ranges>

#include "convert/onnx/ops/ops.h"
#include "convert/onnx/patterns.h"
#include "engine/variable.h"
#include "graph/ops/codes.h"
#include "tensor/evaluate.h"

namespace trestle::onnx {
namespace {

/// Fixed tensors up to this size are worked out once, and not at each run.
constexpr int64_t mostFolded = int64_t{1} << 16;

/// Whether that output holds elements of the op's operand, and not sizes, positions or a type that it chose.
bool keepsType(std::string_view type, size_t output) {
  static const std::set<std::string_view> others{
      "ArgMax", "ArgMin",         "Cast",        "CastLike",      "EyeLike", "If",    "Loop", "NonZero",
      "OneHot", "QuantizeLinear", "QLinearConv", "QLinearMatMul", "Scan",    "Shape", "Size"};
  return !others.contains(type) && (output == 0 || type == "Split");
}

bool isUniform(const Constant& constant) {
  if (isEncoded(constant.type.dtype) && constant.type.dtype != DType::boolean) return false;
  const std::span<const std::byte> bytes = constant.bytes();
  const size_t width = byteSize(constant.type.dtype, 1);
  return std::memcmp(bytes.data(), bytes.data() + width, bytes.size() - width) == 0;
}

bool repeatsItsFirstSlice(const Constant& constant) {
  const Dims& shape = constant.type.shape;
  if (shape.size() < 2 || shape[0] < 2 || shape.count() == 0 || byteSize(constant.type.dtype, 8) < 8 ||
      isUniform(constant))
    return false;
  const std::span<const std::byte> bytes = constant.bytes();
  const size_t slice = bytes.size() / shape[0];
  return std::memcmp(bytes.data(), bytes.data() + slice, bytes.size() - slice) == 0;
}

Tensor uniform(const Constant& constant) {
  const DType dtype = constant.type.dtype;
  const Array first =
      Constant{{dtype == DType::boolean ? DType::u8 : dtype, {}}, nullptr, constant.data}.array();
  const Number number = isFloat(dtype) ? Number{.real = first.toVector<double>()[0]}
                                       : Number{.integer = first.toVector<int64_t>()[0]};
  return mapAs(constant.type, [&] { return ExprBuilder::current().constant(number, computeType(dtype)); });
}

}  // namespace

const std::map<std::string_view, Rule>& rules() {
  static const auto table = [] {
    std::map<std::string_view, Rule> all;
    for (const auto family : {arithmeticRules, attentionRules, controlRules, convolutionRules, gridRules,
                              indexRules, normRules, poolRules, productRules, quantizationRules,
                              recurrentRules, reductionRules, resizeRules, shapeRules}) {
      for (const Rule& rule : family()) all.emplace(rule.type, rule);
    }
    return all;
  }();
  return table;
}

void checkSupported(const Document& document) {
  std::map<std::string, int64_t> counts;
  forEachOperation(document.graph, [&](const Operation& operation) {
    if (!rules().contains(operation.type)) ++counts[operation.type];
  });
  std::vector<std::string> missing;
  for (const auto& [type, count] : counts)
    missing.push_back(count > 1 ? fmt::format("{} ({} times)", type, count) : type);
  if (!missing.empty()) {
    throw InputError(
        "these ops are not supported: {}. If they come last, cut the model before them with 'outputs'",
        join(missing));
  }
  if (document.opset == 0) throw InputError("it names no opset; the file is cut short or damaged");
  if (document.opset < oldestOpset || document.opset > newestOpset) {
    throw InputError(
        "it has opset {}, and this release reads {} to {}; change that with onnx.version_converter",
        document.opset, oldestOpset, newestOpset);
  }
}

Tensor Importer::constant(const Constant& values) {
  Tensor x;
  if (values.type.bytes() == 0) {
    x = full(values.type, 0);
  } else if (isUniform(values)) {
    x = uniform(values);
  } else {
    const auto variable = std::make_shared<Variable>("a constant", values.type);
    variable->borrow(values.data);
    x = variable->tensor();
  }
  fixed_[x.id().first] = true;
  known_[x.id()] = values;
  elements_[x.id()] = values.element;
  return x;
}

Tensor Importer::input(const Constant& values) {
  Tensor x = placeholder(values.type);
  known_[x.id()] = values;
  elements_[x.id()] = values.element;
  return x;
}

bool Importer::isFixed(const Tensor& x) {
  // Without recursion: one op may make a long chain.
  for (std::vector pending{&x.node()}; !pending.empty();) {
    const Node& node = *pending.back();
    const size_t size = pending.size();
    bool fixed = node.op != nullptr;
    for (size_t i = 0; i < node.inputs.size() && !fixed_.contains(node.serial); ++i) {
      const auto found = fixed_.find(node.inputs[i].id().first);
      if (found == fixed_.end()) pending.push_back(&node.inputs[i].node());
      fixed = fixed && found != fixed_.end() && found->second;
    }
    if (pending.size() > size) continue;
    fixed_.emplace(node.serial, fixed);
    pending.pop_back();
  }
  return fixed_.at(x.id().first);
}

const Constant& Importer::valuesOf(const Tensor& x) {
  if (const auto found = known_.find(x.id()); found != known_.end()) return found->second;
  int64_t largest = 0;
  for (const Tensor& first : sortedNodes({x})) {
    if (first.node().op == nullptr && !known_.contains(first.id()))
      throw InputError("what it does depends on the data here, but every shape must be known before a run");
    largest = std::max(largest, first.count());
  }
  checkTable(largest);
  // The plain loops start sooner.
  const auto host = std::make_shared<const Site>(Site{"", largest > 1024 ? "cpu" : "reference"});
  std::vector<Feed> feeds;
  const Tensors result = rewrite({x}, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    const SiteScope scope(host);
    const auto found = known_.find(first.id());
    if (found == known_.end() || node.types.size() > 1)
      return makeNode(*node.op, inputs, node.attrs, node.types);
    return {feeds.emplace_back(placeholder(first.type()), found->second.array()).placeholder};
  });
  Constant values = Constant::of(std::move(evaluate(result, feeds, {.threads = 1})[0]));
  values.element = &elementOf(x);
  return known_[x.id()] = std::move(values);
}

Tensor Importer::folded(const Tensor& x) {
  if (x.node().inputs.empty() || x.count() > mostFolded || !isFixed(x)) return x;
  // Codes stay codes, for the integer kernels.
  const auto stays = [](const Tensor& first) {
    return first.count() > mostFolded || (first.rank() > 1 && Coded::in(first));
  };
  if (std::ranges::any_of(sortedNodes({x}), stays)) return x;
  const Constant values = valuesOf(x);
  if (!repeatsItsFirstSlice(values)) return constant(values);
  // The first axis is mostly the batch. Kept once, the constant is the same for any batch size, so an export
  // can leave that open.
  Constant first = values;
  first.type.shape[0] = 1;
  Tensor y = expand(constant(first), x.shape());
  known_[y.id()] = values;
  elements_[y.id()] = values.element;
  return y;
}

const ElementType& Importer::elementOf(const Tensor& x) const {
  const auto found = elements_.find(x.id());
  return found != elements_.end() ? *found->second : elementType(x.dtype());
}

Tensor Importer::as(const Tensor& x, const ElementType& element) {
  if (&elementOf(x) == &element) return x;
  const auto size = static_cast<double>(int64_t{1} << std::min(element.bits, 32));
  const double shift = element.isSigned ? size / 2 : 0;
  const auto wrap = [&](Scalar value) { return ((value.to(DType::i64) + shift) & (size - 1)) - shift; };
  Tensor y = element.isWidened() ? mapAs({element.dtype, x.shape()}, wrap, x) : cast(x, element.dtype);
  if (y.id() == x.id()) y = copy(x);
  elements_[y.id()] = &element;
  return y;
}

Tensor Importer::value(const std::string& name) {
  for (Scope& scope : std::views::reverse(scopes_)) {
    if (const auto found = scope.values.find(name); found != scope.values.end()) return found->second;
    if (const auto found = scope.graph->constants.find(name); found != scope.graph->constants.end()) {
      const bool isWeight = &scope == scopes_.data() && weights.contains(name);
      return scope.values[name] = isWeight ? weights.at(name) : constant(found->second);
    }
  }
  throw InputError("nothing gives the tensor '{}' a value", name);
}

const Operation* Importer::producer(const std::string& name) const {
  const auto found = scopes_.back().producers.find(name);
  return found != scopes_.back().producers.end() ? found->second : nullptr;
}

void Importer::apply(const Operation& operation) {
  const Rule& rule = rules().at(operation.type);
  Call call(*this, operation);
  // Folding waits for the last link of a chain, so that a chain is planned once.
  if (!std::ranges::all_of(call.inputs, [&](const Tensor& x) { return !x || isFixed(x); })) {
    for (Tensor& x : call.inputs) x = x ? folded(x) : x;
  }
  const Tensor recognised = recognise(call);
  Tensors outputs = recognised ? Tensors{recognised} : rule.apply(call);

  // An integer result in a wider type wraps as its own would.
  const size_t first = operation.type == "Where" ? 1 : 0;
  const ElementType* element = call.has(first) ? &elementOf(call[first]) : nullptr;
  for (size_t i = 0; i < operation.outputs.size(); ++i) {
    if (!call.wants(i)) continue;
    if (i >= outputs.size()) throw InputError("output {} is not supported", i);
    Tensor& y = outputs[i];
    if (element != nullptr && element->dtype == y.dtype() && keepsType(operation.type, i) &&
        !elements_.contains(y.id()))
      y = as(y, *element);
    if (!isFixed(y)) {
      y = mergeBranches(y);
      shapes.push_back(y.shape());
    }
    scopes_.back().values[operation.outputs[i]] = y;
    scopes_.back().producers[operation.outputs[i]] = &operation;
  }
}

Tensors Importer::run(const Graph& graph, const Tensors& inputs) {
  if (inputs.size() != graph.inputs.size())
    throw InputError("the graph takes {} inputs, not {}", graph.inputs.size(), inputs.size());
  operations_ += 1 + std::ssize(graph.operations);
  if (operations_ > mostOperations)
    throw InputError("with its loops written out, the model has more than {} operations", mostOperations);
  scopes_.push_back({&graph});
  for (size_t i = 0; i < inputs.size(); ++i) scopes_.back().values[graph.inputs[i].name] = inputs[i];
  for (const Operation& operation : graph.operations) {
    try {
      apply(operation);
    } catch (const InputError& problem) {
      throw InputError("the {} that gives '{}': {}", operation.type, join(operation.outputs, "', '"),
                       problem.what());
    }
  }
  Tensors outputs;
  for (const Port& port : graph.outputs) outputs.push_back(value(port.name));
  scopes_.pop_back();
  return outputs;
}

Call::Call(Importer& importer, const Operation& operation) : importer(importer), operation(operation) {
  for (const std::string& name : operation.inputs)
    inputs.push_back(name.empty() ? Tensor() : importer.value(name));
}

const Tensor& Call::operator[](size_t input) const {
  if (!has(input)) throw InputError("input {} is missing", input);
  return inputs[input];
}

const Tensors& Call::all() const {
  for (size_t i = 0; i < std::max<size_t>(inputs.size(), 1); ++i) (*this)[i];
  return inputs;
}

void Call::throwBadAttribute(std::string_view name) const {
  throw InputError("its attribute '{}' is {}", name, has(name) ? "of the wrong kind" : "missing");
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return has(name) || !fallback ? attribute<int64_t>(name) : *fallback;
}

double Call::real(std::string_view name, double fallback) const {
  return has(name) ? attribute<double>(name) : fallback;
}

std::string Call::choice(std::string_view name, const std::vector<std::string>& choices) const {
  const std::string& text = has(name) ? attribute<std::string>(name) : choices[0];
  if (std::ranges::count(choices, text) == 0)
    throw InputError("{} = {} is not supported; expected one of {}", name, text, join(choices));
  return text;
}

List Call::integers(std::string_view name, const List& fallback) const {
  const List& values = has(name) ? attribute<List>(name) : fallback;
  if (!fallback.empty() && values.size() != fallback.size())
    throw InputError("'{}' has {} values, and needs {}", name, values.size(), fallback.size());
  return values;
}

int Call::axis(std::optional<int64_t> fallback, std::string_view name) const {
  return checkAxis(name, (*this)[0], integer(name, fallback));
}

List Call::list(size_t input, std::string_view older) const {
  return has(input) ? importer.valuesOf(inputs[input]).array().toVector<int64_t>() : integers(older);
}

std::vector<double> Call::reals(size_t input, std::string_view older) const {
  if (has(input)) return importer.valuesOf(inputs[input]).array().toVector<double>();
  return has(older) ? attribute<std::vector<double>>(older) : std::vector<double>{};
}

double Call::number(size_t input) const {
  if ((*this)[input].count() != 1)
    throw InputError("input {} must be one number, not {}", input, toString(inputs[input].type()));
  return reals(input)[0];
}

}  // namespace trestle::onnx
