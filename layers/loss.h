#pragma once

#include "layers/activation.h"
#include "layers/layer.h"

namespace trestle {

/// A last layer that takes a label. Its output is the prediction.
class Loss : public Layer {
 public:
  /// The batch's mean loss, with no axes. `x` and `label` are f32 of one shape.
  virtual Tensor loss(const Tensor& x, const Tensor& label) const = 0;
  /// The activation that turns `x` into the prediction.
  virtual std::string link() const { return "none"; }
  /// Whether the label is one of W classes, whatever the link.
  virtual bool takesClasses() const { return false; }
  /// Whether the loss is a mean over rows, and not over samples. A label's class id may then be negative.
  virtual bool countsRows() const { return false; }
  /// If so: how much each row counts, with a last axis of size 1.
  virtual Tensor rowWeights(const Tensor& /*label*/) const { return {}; }
  /// In training: updates weights that follow the labels with no gradient. `input` is the layer's own.
  virtual void learn(Pass& /*pass*/, const Tensor& /*input*/, const Tensor& /*label*/) const {}

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {activate(link(), inputs[0])};
  }
};

}  // namespace trestle
