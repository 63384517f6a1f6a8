// The op graph. A Tensor is one output of an immutable node; applying an op to tensors makes a new node.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graph/attrs.h"
#include "graph/dtype.h"

namespace trestle {

struct Node;
struct Op;
class Variable;

class Tensor {
 public:
  /// No tensor: "this input has no gradient", for example.
  Tensor() = default;
  Tensor(std::shared_ptr<const Node> node, int index) : node_(std::move(node)), index_(index) {}

  explicit operator bool() const { return node_ != nullptr; }
  const Node& node() const;
  int index() const { return index_; }
  /// Another output of the same node.
  Tensor sibling(int index) const { return {node_, index}; }
  /// All of them, this one included.
  std::vector<Tensor> siblings() const;

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int64_t size(int axis) const { return shape()[axis]; }
  int rank() const { return shape().size(); }
  int64_t count() const { return shape().count(); }

  /// Orders by creation, for use as a key.
  std::pair<uint64_t, int> id() const;

 private:
  friend struct Node;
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

/// Sets the site of the nodes that this thread creates while it lives.
class SiteScope {
 public:
  explicit SiteScope(std::shared_ptr<const Site> site);
  explicit SiteScope(Site site) : SiteScope(std::make_shared<const Site>(std::move(site))) {}
  SiteScope(const SiteScope&) = delete;
  SiteScope& operator=(const SiteScope&) = delete;
  ~SiteScope();
  static const std::shared_ptr<const Site>& current();

 private:
  std::shared_ptr<const Site> outer_;
};

struct Node {
  Node(const Op* op, Tensors inputs, Attrs attrs, std::vector<TensorType> types);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  /// Null for a leaf: a placeholder, or the read of a variable.
  const Op* op;
  Tensors inputs;
  Attrs attrs;
  std::vector<TensorType> types;
  std::shared_ptr<const Site> site;
  std::shared_ptr<Variable> variable;
  /// Grows with creation, so it sorts nodes into program order, inputs first.
  uint64_t serial;
};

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

/// For each of `wrt`, the sum over outputs of seed times derivative. Zeros where nothing flows.
Tensors gradients(const Tensors& outputs, const Tensors& seeds, const Tensors& wrt);

}  // namespace trestle
