// A cell run over the rows of a 1:T:F input, from zero states.
#include "graph/ops/index.h"
#include "graph/ops/iterate.h"
#include "graph/ops/shape.h"
#include "layers/cell.h"
#include "layers/dropout.h"

namespace trestle {
namespace {

template <class Step>
class Recurrent : public Step {
 protected:
  /// What the layer reads, time first.
  struct Sequence {
    Tensor x;        ///< [T, B, F]
    Tensor lengths;  ///< i64 [1, B, 1], or no tensor.
  };

  Layer::Arity inputCount() const override { return {1, 2}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return {batchFirst(run(pass, read(pass, inputs), false))};
  }

  static Sequence read(Pass& pass, const Tensors& inputs) {
    const Tensor& x = inputs[0];
    if (x.size(1) != 1)
      throw InputError("needs a 1:T:F input, with a row for each step, not {}", sampleText(x));
    Sequence sequence{permute(reshape(x, {x.size(0), x.size(2), x.size(3)}), {1, 0, 2})};
    if (inputs.size() == 1) return sequence;
    if (inputs[1].count() != x.size(0))
      throw InputError("takes the length of each sequence as its second input, 1:1:1, not {}",
                       sampleText(inputs[1]));
    sequence.lengths = reshape(pass.ids(inputs[1], x.size(2) + 1), {1, x.size(0), 1});
    // An id may lose its fraction, but a length that has one was scaled by mistake.
    const auto mark = [](Scalar given, Scalar whole) {
      return select(equal(given, whole.to(DType::f32)), 0, -1);
    };
    const Tensor given = reshape(cast(inputs[1], DType::f32), sequence.lengths.shape());
    pass.ids(mapAs(given.type(), mark, given, sequence.lengths), x.size(2) + 1);
    return sequence;
  }

  /// [T, B, unit], or [1, B, unit] without sequences. Past its length a sample keeps its states and gives
  /// zeros.
  Tensor run(Pass& pass, const Sequence& input, bool reverse) const {
    const Dims shape = input.x.shape().with(2, *this->unit);
    const auto w = this->weights(pass, input.x.size(2), reverse ? "reverse_" : "");
    Tensors sequences{this->project(w, input.x)};
    const bool drops = dropsOut(pass, *this->dropoutRate);
    if (drops) {
      const Tensor ones = full({DType::f32, {shape[1], shape[0], shape[2]}}, 1);
      sequences.push_back(permute(dropout(pass, ones, *this->dropoutRate), {1, 0, 2}));
    }
    if (input.lengths) {
      sequences.push_back(mapAs(
          {DType::f32, shape.with(2, 1)}, [](Scalar length) { return indexAlong(-3) < length; },
          input.lengths));
    }
    const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
      Tensors next = this->step(w, slices[0], states);
      if (drops) next[0] = next[0] * slices[1];
      Tensor output = next[0];
      if (input.lengths) {
        output = map([](Scalar within, Scalar h) { return select(within, h, 0); }, slices.back(), output);
        for (size_t i = 0; i < next.size(); ++i) next[i] = map(select, slices.back(), next[i], states[i]);
      }
      return {next, *returnSequences ? Tensors{castForProduct(output)} : Tensors{}};
    };
    const Tensors zeros(this->stateCount, full({computeType(sequences[0].dtype()), shape.slice(1, 3)}, 0));
    const Iterated result = iterate(zeros, sequences, step, reverse);
    return *returnSequences ? result.outputs[0] : reshape(result.states[0], shape.with(0, 1));
  }

  static Tensor batchFirst(const Tensor& y) {
    return reshape(permute(y, {1, 0, 2}), {y.size(1), 1, y.size(0), y.size(2)});
  }

  Property<bool> returnSequences{this, "return_sequences", "false",
                                 "Gives h at every step, and not only the last.", kinds::boolean()};
};

class Lstm final : public Recurrent<LstmStep> {
  Property<bool> bidirectional_{this, "bidirectional", "false",
                                "Joins on the output of a second set of weights, run from the end. Without "
                                "return_sequences that has seen just the last step, as in nntrainer.",
                                kinds::boolean()};
  Property<int64_t> longest_{this, "max_timestep", unset, "Has no effect; accepted for nntrainer's files.",
                             kinds::integer(1)};

  static Sequence lastStep(const Sequence& all) {
    if (!all.lengths) return {slice(all.x, 0, all.x.size(0) - 1, all.x.size(0))};
    return {takeAlong(all.x, map([](Scalar length) { return length - 1; }, all.lengths), 0), all.lengths};
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Sequence input = read(pass, inputs);
    Tensors halves{run(pass, input, false)};
    if (*bidirectional_) halves.push_back(run(pass, *returnSequences ? input : lastStep(input), true));
    return {batchFirst(concat(halves, 2))};
  }
};

const bool registered =
    layerTypes().add<Recurrent<RnnStep>>(
        "rnn",
        "Runs `rnncell` over the rows of a 1:T:F input. An optional second input, 1:1:1, gives each sample's "
        "length; later rows are ignored, and their outputs are zeros.") &&
    layerTypes().add<Recurrent<GruStep>>("gru", "Runs `grucell` over a sequence, as `rnn` does.") &&
    layerTypes().add<Lstm>("lstm", "Runs `lstmcell` over a sequence, as `rnn` does.");

}  // namespace
}  // namespace trestle
