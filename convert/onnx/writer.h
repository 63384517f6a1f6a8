// Turns ops into an ONNX graph. An op that ONNX lacks is written as its definition.
#pragma once

#include <set>

#include "convert/onnx/document.h"
#include "graph/tensor.h"

namespace trestle::onnx {

constexpr int64_t writtenOpset = 18;

/// What a dtype is written as: narrow floats are f32, so a model's precision does not go into the file.
const ElementType& writtenType(DType dtype);

class Writer {
 public:
  using Names = std::vector<std::string>;
  using Attributes = decltype(Operation::attributes);
  using VariableReader = std::function<Constant(const std::shared_ptr<Variable>& variable)>;

  explicit Writer(VariableReader read) : read_(std::move(read)) {}

  /// Says what a placeholder is called.
  void bind(const Tensor& x, const std::string& name) { names_[x.id()] = name; }
  /// Adds all that they are computed from, and gives their names.
  Names write(const Tensors& results);
  /// A loop's body, whose last inputs are the `outer` tensors of this graph.
  Graph writeBody(const Subgraph& body, const Names& outer);

  /// Of a tensor that has been written, perhaps in another shape.
  std::string nameOf(const Tensor& x) { return nameOf(x, x.shape()); }
  std::string nameOf(const Tensor& x, const Dims& shape);
  /// One that nothing else has.
  std::string fresh(const std::string& stem);
  Names add(const std::string& type, Names inputs, Attributes attributes, size_t outputs);
  std::string add(const std::string& type, Names inputs, Attributes attributes = {}) {
    return add(type, std::move(inputs), std::move(attributes), 1)[0];
  }
  std::string cast(const std::string& x, DType from, DType to);
  std::string constant(Constant values);
  std::string list(const Dims& values) { return constant(Constant::of({values.begin(), values.end()})); }
  std::string integer(int64_t value) { return constant(Constant::of(Array({}, std::vector{value}))); }
  std::string number(double value, DType dtype);

  Graph graph;

 private:
  VariableReader read_;
  std::map<std::pair<uint64_t, int>, std::string> names_;
  std::map<std::shared_ptr<Variable>, std::string> variables_;
  std::set<std::string> taken_;
  /// The layer whose ops are being written.
  std::string layer_;
};

/// A `map`, as an op for each instruction of its body.
std::string writeMap(Writer& out, const Node& node);

}  // namespace trestle::onnx
