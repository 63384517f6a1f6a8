// Turns an ONNX graph into ops. Shapes are known by then, so what the graph computes from them is folded.
#pragma once

#include <set>
#include <unordered_map>

#include "convert/onnx/document.h"
#include "graph/tensor.h"

namespace trestle {
class Pass;
}

namespace trestle::onnx {

using List = std::vector<int64_t>;

/// Use it under a SiteScope.
class Importer {
 public:
  explicit Importer(int64_t opset) : opset(opset) {}

  /// The graph's outputs. Inside an op, it also sees the values of the graphs around it.
  Tensors run(const Graph& graph, const Tensors& inputs);
  /// Throws if no graph that is running has given it a value.
  Tensor value(const std::string& name);
  /// Null for an input or a constant.
  const Operation* producer(const std::string& name) const;

  Tensor constant(const Constant& values);
  /// A placeholder whose values may be asked for, where an op needs them to know a shape.
  Tensor input(const Constant& values);
  /// Whether it depends on constants and shapes alone.
  bool isFixed(const Tensor& x);
  /// Works them out now. Throws unless it is fixed, or comes from such an input as above.
  const Constant& valuesOf(const Tensor& x);
  /// A small fixed tensor as a constant, and any other as it is.
  Tensor folded(const Tensor& x);

  /// ONNX's type, which says more than the dtype where that is wider.
  const ElementType& elementOf(const Tensor& x) const;
  /// x converted to that type. Integers wrap.
  Tensor as(const Tensor& x, const ElementType& element);

  const int64_t opset;
  /// These stand in for the outermost graph's constants of the same names.
  std::map<std::string, Tensor> weights;
  /// Null outside a model, and inside a loop.
  Pass* pass = nullptr;
  /// The weights that batch norms move in training.
  std::set<std::string> statistics;
  /// For a graph that was made for one batch size and is given another: a Reshape's first size follows.
  int64_t statedBatch = 0;
  int64_t actualBatch = 0;
  /// Of each result so far that is not fixed.
  std::vector<Dims> shapes;

 private:
  struct Scope {
    const Graph* graph;
    std::unordered_map<std::string, Tensor> values;
    std::unordered_map<std::string, const Operation*> producers;
  };

  void apply(const Operation& operation);

  std::vector<Scope> scopes_;
  std::map<std::pair<uint64_t, int>, Constant> known_;
  std::map<std::pair<uint64_t, int>, const ElementType*> elements_;
  std::unordered_map<uint64_t, bool> fixed_;
  int64_t operations_ = 0;
};

/// One operation with its operands. Whatever is missing or of the wrong kind throws InputError.
class Call {
 public:
  Call(Importer& importer, const Operation& operation);

  bool has(size_t input) const { return input < inputs.size() && inputs[input]; }
  const Tensor& operator[](size_t input) const;
  /// Every input, none left out.
  const Tensors& all() const;
  bool wants(size_t output) const {
    return output < operation.outputs.size() && !operation.outputs[output].empty();
  }

  bool has(std::string_view name) const { return operation.attributes.contains(name); }
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const {
    return integer(name, fallback ? 1 : 0) != 0;
  }
  double real(std::string_view name, double fallback) const;
  /// One of the choices, by default the first.
  std::string choice(std::string_view name, const std::vector<std::string>& choices) const;
  /// As many as `fallback` has, unless that is empty.
  List integers(std::string_view name, const List& fallback = {}) const;
  template <class T>
  const T& attribute(std::string_view name) const {
    const auto found = operation.attributes.find(name);
    const T* value = found != operation.attributes.end() ? std::get_if<T>(&found->second) : nullptr;
    if (value == nullptr) throwBadAttribute(name);
    return *value;
  }
  /// An axis of the first input, counted from the front.
  int axis(std::optional<int64_t> fallback, std::string_view name = "axis") const;

  /// The values of an input, which must not depend on the data. If it is left out, the attribute that held
  /// them in older opsets; or else none.
  List list(size_t input, std::string_view older = "") const;
  std::vector<double> reals(size_t input, std::string_view older = "") const;
  /// Likewise, of an input with one element.
  double number(size_t input) const;

  Importer& importer;
  const Operation& operation;
  /// No tensor where one is left out.
  Tensors inputs;

 private:
  [[noreturn]] void throwBadAttribute(std::string_view name) const;
};

/// How one type of op becomes ours.
struct Rule {
  static constexpr size_t none = SIZE_MAX;

  std::string_view type;
  Tensors (*apply)(const Call& call);
  /// The inputs from this one on say what the op does, so they are never trained.
  size_t firstSetting = none;
  /// Whether its other constant operands are weights, even where they are single numbers or Constant ops.
  bool learns = false;
};
using Rules = std::vector<Rule>;

const std::map<std::string_view, Rule>& rules();
/// Lists every type of op that has no rule in one message. The opset must be known too.
void checkSupported(const Document& document);

}  // namespace trestle::onnx
