// One step of a recurrent network. The inputs are x and the states, each 1:1:W, and the outputs the new
// states.
#include "graph/ops/shape.h"
#include "layers/cell.h"
#include "layers/dropout.h"

namespace trestle {
namespace {

template <class Step>
class OneStep : public Step {
 protected:
  Layer::Arity inputCount() const override { return {1 + this->stateCount, 1 + this->stateCount}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Dims shape = inputs[0].shape().with(3, *this->unit);
    const auto rows = [](const Tensor& x) { return reshape(x, {x.shape().slice(0, 3).count(), x.size(3)}); };
    Tensors states;
    for (size_t i = 1; i < inputs.size(); ++i) {
      if (inputs[i].shape() != shape)
        throw InputError("needs each state as {}, not {}", toColonString(shape.slice(1, 4)),
                         sampleText(inputs[i]));
      states.push_back(rows(cast(inputs[i], promote(inputs[0].dtype(), DType::f32))));
    }
    const auto w = this->weights(pass, inputs[0].size(3));
    states = this->step(w, this->project(w, rows(inputs[0])), states);
    for (Tensor& state : states) state = reshape(state, shape);
    states[0] = dropout(pass, states[0], *this->dropoutRate);
    return states;
  }
};

class ZoneoutLstmCell final : public OneStep<LstmStep> {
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
    Tensors states = OneStep::forward(pass, inputs);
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
    layerTypes().add<OneStep<RnnStep>>("rnncell", "From x and h, the next h.") &&
    layerTypes().add<OneStep<GruStep>>(
        "grucell", "From x and h, the next h. The gates are in the order update, reset, candidate.") &&
    layerTypes().add<OneStep<LstmStep>>(
        "lstmcell",
        "From x, h and c, the next h and c. The gates are in the order input, forget, candidate, output.") &&
    layerTypes().add<ZoneoutLstmCell>(
        "zoneout_lstmcell", "An `lstmcell` whose states keep their old values at random in training.");

}  // namespace
}  // namespace trestle
