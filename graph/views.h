// Following a tensor back through the ops that only rearrange it.
#pragma once

#include "graph/op.h"
#include "graph/ops/elementwise.h"

namespace trestle {

inline bool isView(const Node& node) { return node.op != nullptr && node.op->view != nullptr; }

/// The same view of x, which has the shape of the view's own input and any dtype.
inline Tensor sameView(const Node& view, const Tensor& x) {
  return makeNode(*view.op, {x}, view.attrs, {{x.dtype(), view.types[0].shape}})[0];
}

/// What a tensor is made from by casts and views alone. It must not outlive that tensor.
struct ViewSource {
  explicit ViewSource(const Tensor& x) : tensor(x) {
    for (const Node* node = &x.node(); isView(*node) || isCast(*node); node = &tensor.node()) {
      if (isView(*node)) views.insert(views.begin(), node);
      tensor = node->inputs[0];
    }
  }

  Tensor tensor;
  /// In the order that they are applied.
  std::vector<const Node*> views;
};

}  // namespace trestle
