#pragma once

#include "graph/op.h"
#include "graph/ops/elementwise.h"

namespace trestle {

/// What a tensor is made from by casts and views alone. It must not outlive that tensor.
struct ViewSource {
  explicit ViewSource(const Tensor& x) : tensor(x) {
    for (const Node* node = &x.node(); node->op != nullptr && (node->op->view != nullptr || isCast(*node));
         node = &tensor.node()) {
      if (node->op->view != nullptr) views.insert(views.begin(), node);
      tensor = node->inputs[0];
    }
  }

  Tensor tensor;
  /// In the order that they are applied.
  std::vector<const Node*> views;
};

}  // namespace trestle
