// The op graph. A Tensor is one output of an immutable node; applying an op to tensors makes a new node.
// If its operands have values, the op runs at once instead, and the result has values too.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/attrs.h"
#include "graph/dtype.h"

namespace trestle {

struct Node;
struct Op;
class Index;
class Selection;
class Term;
class Variable;

/// One axis, a list of them, or by default all. Negative ones count from the end.
struct Axes {
  Axes() = default;
  Axes(int64_t axis) : named(Dims{axis}) {}                         // NOLINT(*-explicit-*)
  Axes(std::initializer_list<int64_t> axes) : named(Dims(axes)) {}  // NOLINT(*-explicit-*)
  Axes(const Dims& axes) : named(axes) {}                           // NOLINT(*-explicit-*)

  std::optional<Dims> named;
};

/// A handle: its copies are the same tensor.
class Tensor {
 public:
  /// No tensor: "this input has no gradient", for example.
  Tensor() = default;
  Tensor(std::shared_ptr<const Node> node, int index) : node_(std::move(node)), index_(index) {}

  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  ~Tensor() = default;
  /// Makes this handle stand for another tensor. To change the elements, use `assign`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;

  explicit operator bool() const { return node_ != nullptr; }
  const Node& node() const {
    if (!node_) throwUnset();
    return *node_;
  }
  int index() const { return index_; }
  /// Another output of the same node.
  Tensor sibling(int index) const { return {node_, index}; }
  /// All of them, this one included.
  std::vector<Tensor> siblings() const;

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int64_t size(int axis) const {
    if (axis < -rank() || axis >= rank()) throwNoAxis(axis);
    return shape()[axis];
  }
  int rank() const { return shape().size(); }
  int64_t count() const { return shape().count(); }

  /// Orders by creation, for use as a key.
  std::pair<uint64_t, int> id() const;

  /// As in NumPy: the axes go unless they are kept. Sums of integers are i64.
  Tensor sum(const Axes& axes = {}, bool keep = false) const;
  Tensor mean(const Axes& axes = {}, bool keep = false) const;
  Tensor max(const Axes& axes = {}, bool keep = false) const;
  Tensor min(const Axes& axes = {}, bool keep = false) const;
  /// Divides by the count less `correction`: 1 as in PyTorch, or 0 as in NumPy.
  Tensor var(const Axes& axes = {}, bool keep = false, int64_t correction = 1) const;

  /// False for a placeholder or a variable, and for all that is computed from one.
  bool hasValues() const;

  // The rest is for tensors that have values. It is defined in tensor/, and described in docs/tensors.md.
  // NOLINTBEGIN(*-use-nodiscard)
  const std::string& engine() const;
  /// A copy there, unless it is there already.
  Tensor on(const std::string& engine) const;
  /// Row-major, converted to T.
  template <class T = float>
  std::vector<T> toVector() const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> values(count());
    read(dtypeOf<T>(), values.data());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }
  /// Its only element.
  template <class T = double>
  T item() const {
    T value{};
    readOne(dtypeOf<T>(), &value);
    return value;
  }
  /// In elements; they can be 0 or negative.
  const Dims& strides() const;
  /// The first element, in the engine's memory. Writing through it counts as a change only after `touch`.
  void* data() const;
  void touch() const;

  Selection operator[](const Index& index) const;
  Selection operator[](std::initializer_list<Index> indices) const;
  /// Overwrites its elements, and so those of all that it shares memory with. The value broadcasts.
  void assign(const Term& value) const;

  /// Makes it a leaf, whose `grad` collects what `backward` finds. Returns the same tensor.
  Tensor requireGrad(bool required = true) const;
  bool requiresGrad() const;
  /// No tensor before the first `backward`, and after `zeroGrad`.
  Tensor grad() const;
  void zeroGrad() const;
  /// The seed may be left out for a single element. What was saved for this is freed, unless it is kept.
  void backward(const Tensor& seed, bool keepGraph = false) const;
  void backward() const { backward({}); }
  /// The same memory, with no gradient flowing back. It works in a layer too.
  Tensor detach() const;
  // NOLINTEND(*-use-nodiscard)

 private:
  friend struct Node;
  friend struct Held;
  [[noreturn]] static void throwUnset();
  [[noreturn]] void throwNoAxis(int axis) const;
  void read(DType dtype, void* values) const;
  void readOne(DType dtype, void* value) const;

  std::shared_ptr<const Node> node_;
  int index_ = 0;
};
using Tensors = std::vector<Tensor>;
std::vector<TensorType> typesOf(const Tensors& tensors);

/// Where ops are being written. Nodes inherit it, and so do their gradients and definitions.
struct Site {
  std::string layer;
  std::string engine = "cpu";
  /// f32 operands of matmul and conv2d are cast to this.
  DType productType = DType::f32;
};

/// Sets the site of the nodes that this thread creates while it lives. Under it an op with no operands, such
/// as `full`, is recorded too. Under none, or with `eager`, that runs at once on the site's engine.
class SiteScope {
 public:
  explicit SiteScope(std::shared_ptr<const Site> site, bool eager = false);
  explicit SiteScope(Site site) : SiteScope(std::make_shared<const Site>(std::move(site))) {}
  SiteScope(const SiteScope&) = delete;
  SiteScope& operator=(const SiteScope&) = delete;
  ~SiteScope();
  static const std::shared_ptr<const Site>& current();
  static bool isEager();

 private:
  std::shared_ptr<const Site> outer_;
  bool wasEager_;
};

struct Node {
  Node(const Op* op, Tensors inputs, Attrs attrs, std::vector<TensorType> types);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  /// Null for a leaf: a placeholder, the read of a variable, or a tensor that has values.
  const Op* op;
  Tensors inputs;
  Attrs attrs;
  std::vector<TensorType> types;
  std::shared_ptr<const Site> site;
  std::shared_ptr<Variable> variable;
  /// Grows with creation, so it sorts nodes into program order, inputs first.
  uint64_t serial;
  /// Whether this is the base of a Held (tensor/held.h).
  bool held = false;
};

inline const TensorType& Tensor::type() const { return node().types[index_]; }
inline bool Tensor::hasValues() const { return node().held; }

/// A tensor whose values are supplied at each run.
Tensor placeholder(const TensorType& type);
/// Applies an op, checking its operands. Returns all its outputs.
Tensors apply(const Op& op, Tensors inputs, Attrs attrs = {});
/// Makes a node with no checks: for passes, which already know the types.
Tensors makeNode(const Op& op, Tensors inputs, Attrs attrs, std::vector<TensorType> types);

/// Output 0 of every node that the roots depend on, in program order.
Tensors sortedNodes(const Tensors& roots);

/// Rebuilds a graph node by node. `rule` gets each node and its rebuilt inputs, under the node's site,
/// and returns the replacement outputs, or none to keep the op.
Tensors rewrite(const Tensors& roots,
                const std::function<Tensors(const Tensor& node, const Tensors& inputs)>& rule);

/// Ops from placeholders to results.
struct Subgraph {
  Tensors inputs;
  Tensors outputs;
};
/// Its ops again, on other inputs.
Tensors replay(const Subgraph& body, const Tensors& arguments);

/// For each of `wrt`, the sum over outputs of seed times derivative. Zeros where nothing flows. For tensors
/// that have values, see `grad` in tensor/autograd.h.
Tensors gradients(const Tensors& outputs, const Tensors& seeds, const Tensors& wrt);

}  // namespace trestle
