// Layers in a hand-written loop.
#pragma once

#include "layers/layer.h"

namespace trestle {

/// A tensor to train, and what its layer's keys ask of the update.
struct Parameter {
  Parameter(Tensor value) : value(std::move(value)) {}  // NOLINT(*-explicit-*)

  Tensor value;
  /// "layer:weight", by which an optimizer's groups choose it.
  std::string name;
  /// As in WeightSpec.
  double decay = 0;
  double l2 = 0;
  /// Limits the joint norm of all the gradients that have such a limit; 0 is off.
  double clipNorm = 0;
};
using Parameters = std::vector<Parameter>;

struct ModuleOptions {
  /// Of the weights: f32, f64, f16 or bf16.
  DType dtype = DType::f32;
  /// With the layer's name, it fixes the first weights and the dropout masks just as it does in a model.
  uint64_t seed = 0;
};

/// A layer with weights of its own, called on tensors that have values. The first call makes the weights, on
/// the engine of its input. Copies share them. One thread uses it at a time.
class Module {
 public:
  Module(const std::string& type, const std::vector<std::string>& properties = {},
         const ModuleOptions& options = {})
      : Module(createLayer(type, properties), options) {}
  explicit Module(std::shared_ptr<Layer> layer, const ModuleOptions& options = {});

  /// An input may leave out C, or C and H, where they are 1. An output then does likewise, and a flat one
  /// always.
  Tensor operator()(const Tensor& x) const;
  Tensors operator()(const Tensors& inputs) const;
  /// For a loss layer: the batch's mean. The label has the shape of x, or else holds a class id for each row.
  Tensor loss(const Tensor& x, const Tensor& label) const;

  /// Whether dropout and batch statistics apply. They do at first.
  void setTraining(bool training) const;
  /// The weights that are trained. Throws before the first call.
  Parameters parameters() const;
  /// All of them by name, B:C:H:W. Use `assign` to load them.
  const std::map<std::string, Tensor>& weights() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

Parameters parametersOf(const std::vector<Module>& modules);

}  // namespace trestle
