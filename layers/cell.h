// The maths of one recurrent step, for the cells and for the layers that run a cell over a sequence.
#pragma once

#include "layers/activation.h"
#include "layers/weighted_layer.h"

namespace trestle {

/// Gates are blocks of `unit` columns. States are [rows, unit], and the first is h.
class Cell : public WeightedLayer {
 protected:
  /// Matrices, and biases of one row. A bias is no tensor if it is disabled or integrated.
  struct Weights {
    Tensor input;
    Tensor hidden;
    Tensor inputBias;
    Tensor hiddenBias;
  };

  Cell(int64_t gates, size_t states) : stateCount(states), gates_(gates) {}

  Weights weights(Pass& pass, int64_t features, const std::string& prefix = "") const;
  /// x's share of the gates, for any number of steps at once.
  static Tensor project(const Weights& w, const Tensor& x);
  /// The next states. They keep full precision whatever that of the products.
  virtual Tensors step(const Weights& w, const Tensor& projected, const Tensors& states) const = 0;

  /// x * matrix + bias, in full precision.
  static Tensor affine(const Tensor& x, const Tensor& matrix, const Tensor& bias);
  Tensor gate(const Tensor& all, int64_t first, int64_t count = 1) const;
  Tensor squash(const Tensor& x) const;

  const size_t stateCount;
  Property<int64_t> unit{this, "unit", required, "Width of the state.", kinds::integer(1, INT32_MAX)};
  Property<double> dropoutRate{this, "dropout_rate", "0", "On each new h, in training.", kinds::number(0, 1)};

 private:
  int64_t gates_;
  Property<std::string> stateActivation_{this, "hidden_state_activation", "tanh", "For the candidate state.",
                                         kinds::oneOf(activationNames())};
  Property<bool> integrateBias_{this, "integrate_bias", "false", "One bias in place of two.",
                                kinds::boolean()};
};

class RnnStep : public Cell {
 protected:
  RnnStep() : Cell(1, 1) {}
  Tensors step(const Weights& w, const Tensor& projected, const Tensors& states) const override;
};

class GatedCell : public Cell {
 protected:
  using Cell::Cell;
  Tensor open(const Tensor& x) const;

 private:
  Property<std::string> gateActivation_{this, "recurrent_activation", "sigmoid", "For the gates.",
                                        kinds::oneOf(activationNames())};
};

class GruStep : public GatedCell {
 protected:
  GruStep() : GatedCell(3, 1) {}
  Tensors step(const Weights& w, const Tensor& projected, const Tensors& states) const override;

 private:
  Property<bool> resetAfter_{this, "reset_after", "true", "Applies the reset gate after the product with h.",
                             kinds::boolean()};
};

class LstmStep : public GatedCell {
 protected:
  LstmStep() : GatedCell(4, 2) {}
  Tensors step(const Weights& w, const Tensor& projected, const Tensors& states) const override;
};

}  // namespace trestle
