// One step of a recurrent network. The inputs are x and the states, each 1:1:W, and the outputs the new
// states.
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "layers/activation.h"
#include "layers/dropout.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class Cell : public WeightedLayer {
 protected:
  /// Gates are blocks of `unit` columns. A bias is no tensor if it is disabled or integrated.
  struct Weights {
    Tensor input;
    Tensor hidden;
    Tensor inputBias;
    Tensor hiddenBias;
  };

  Weights weights(Pass& pass, const Tensors& inputs, int64_t gates) const {
    const Dims& shape = inputs[0].shape();
    for (size_t i = 1; i < inputs.size(); ++i) {
      if (inputs[i].shape() != shape.with(3, *unit))
        throw InputError("needs each state as {}, not {}", toColonString(shape.with(3, *unit).slice(1, 4)),
                         sampleText(inputs[i]));
    }
    const int64_t width = gates * *unit;
    Weights all{weight(pass, "weight_ih", {1, 1, shape[3], width}),
                weight(pass, "weight_hh", {1, 1, *unit, width}),
                bias(pass, biasSpec(*integrateBias_ ? "bias_h" : "bias_ih", {1, 1, 1, width}))};
    if (!*integrateBias_) all.hiddenBias = bias(pass, biasSpec("bias_hh", {1, 1, 1, width}));
    return all;
  }

  static Tensor bothProducts(const Weights& w, const Tensors& inputs) {
    return plus(matmul(inputs[0], w.input), w.inputBias) + plus(matmul(inputs[1], w.hidden), w.hiddenBias);
  }
  Tensor gate(const Tensor& all, int64_t number) const {
    return all ? slice(all, 3, number * *unit, (number + 1) * *unit) : all;
  }
  Tensor squash(const Tensor& x) const { return activate(*stateActivation_, x); }

  Property<int64_t> unit{this, "unit", required, "Width of the state.", kinds::integer(1)};
  Property<double> dropoutRate{this, "dropout_rate", "0", "On the new h, in training.", kinds::number(0, 1)};

 private:
  Property<std::string> stateActivation_{this, "hidden_state_activation", "tanh", "For the candidate state.",
                                         kinds::oneOf(activationNames())};
  Property<bool> integrateBias_{this, "integrate_bias", "false", "One bias in place of two.",
                                kinds::boolean()};
};

class RnnCell final : public Cell {
  Arity inputCount() const override { return {2, 2}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return {dropout(pass, squash(bothProducts(weights(pass, inputs, 1), inputs)), *dropoutRate)};
  }
};

class GatedCell : public Cell {
 protected:
  Tensor open(const Tensor& x) const { return activate(*gateActivation_, x); }

 private:
  Property<std::string> gateActivation_{this, "recurrent_activation", "sigmoid", "For the gates.",
                                        kinds::oneOf(activationNames())};
};

class GruCell final : public GatedCell {
  Property<bool> resetAfter_{this, "reset_after", "true",
                             "Applies the reset gate after the product with h, and not before.",
                             kinds::boolean()};

  Arity inputCount() const override { return {2, 2}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Weights w = weights(pass, inputs, 3);
    const Tensor& h = inputs[1];
    const Tensor fromInput = plus(matmul(inputs[0], w.input), w.inputBias);
    const Tensor fromState = plus(matmul(h, w.hidden), w.hiddenBias);
    const Tensor keep = open(gate(fromInput, 0) + gate(fromState, 0));
    const Tensor reset = open(gate(fromInput, 1) + gate(fromState, 1));
    const Tensor past = *resetAfter_ ? reset * gate(fromState, 2)
                                     : plus(matmul(reset * h, gate(w.hidden, 2)), gate(w.hiddenBias, 2));
    const auto blend = [](Scalar keep, Scalar h, Scalar fresh) { return keep * h + (1 - keep) * fresh; };
    return {dropout(pass, map(blend, keep, h, squash(gate(fromInput, 2) + past)), *dropoutRate)};
  }
};

class LstmCell : public GatedCell {
 protected:
  Arity inputCount() const override { return {3, 3}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor gates = bothProducts(weights(pass, inputs, 4), inputs);
    const Tensor c = open(gate(gates, 1)) * inputs[2] + open(gate(gates, 0)) * squash(gate(gates, 2));
    return {dropout(pass, open(gate(gates, 3)) * squash(c), *dropoutRate), c};
  }
};

class ZoneoutLstmCell final : public LstmCell {
  Property<double> hiddenRate_{this, "hidden_state_zoneout_rate", "0",
                               "The chance that a value of h stays as it was, in training.",
                               kinds::number(0, 1)};
  Property<double> cellRate_{this, "cell_state_zoneout_rate", "0", "The same for c.", kinds::number(0, 1)};
  Property<int64_t> longest_{this, "max_timestep", unset, "Has no effect; accepted for nntrainer's files.",
                             kinds::integer(1)};
  Property<int64_t> timestep_{this, "timestep", unset, "Likewise.", kinds::integer(0)};
  Property<std::string> test_{this, "test", "false", "nntrainer's fixed masks are not supported.",
                              kinds::oneOf({"false"})};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    Tensors states = LstmCell::forward(pass, inputs);
    for (size_t i = 0; pass.training() && i < states.size(); ++i) {
      const auto choose = [&](Scalar uniform, Scalar old, Scalar fresh) {
        return select(uniform < (i == 0 ? *hiddenRate_ : *cellRate_), old, fresh);
      };
      states[i] = mapAs(states[i].type(), choose, pass.uniform(states[i].shape()), inputs[i + 1], states[i]);
    }
    return states;
  }
};

const bool registered =
    layerTypes().add<RnnCell>("rnncell", "From x and h, the next h.") &&
    layerTypes().add<GruCell>(
        "grucell", "From x and h, the next h. The gates are in the order update, reset, candidate.") &&
    layerTypes().add<LstmCell>(
        "lstmcell",
        "From x, h and c, the next h and c. The gates are in the order input, forget, candidate, output.") &&
    layerTypes().add<ZoneoutLstmCell>(
        "zoneout_lstmcell", "An `lstmcell` whose states keep their old values at random in training.");

}  // namespace
}  // namespace trestle
