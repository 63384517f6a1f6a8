// Inference from and to plain memory, a batch or a stretch of a sequence at a time.
#include <cmath>

#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

void checkPointers(int64_t batch, const std::vector<float*>& pointers, size_t count, const char* what) {
  if (batch < 1 || batch > INT32_MAX)
    throw InputError("a batch has 1 to {} samples, not {}", INT32_MAX, batch);
  if (pointers.size() != count)
    throw InputError("the model takes {} {}{}, not {}", count, what, count == 1 ? "" : "s", pointers.size());
  if (const auto null = std::ranges::find(pointers, nullptr); null != pointers.end())
    throw InputError("{} {} is a null pointer", what, null - pointers.begin());
}

Plan& runOn(Model& model, Plan& (Runner::*planFor)(const BatchType&), int64_t batch,
            const std::vector<Field>& fields, const std::vector<float*>& values) {
  std::vector<Column> columns;
  for (const Field& field : fields) columns.push_back(Column::of(field, Column::Encoding::plain));
  Plan& plan = (model.runner().*planFor)({batch, normalized(model, std::move(columns))});
  for (size_t i = 0; i < fields.size(); ++i)
    plan.feed(i, std::as_bytes(std::span(values[i], batch * fields[i].shape.count())));
  plan.run();
  return plan;
}

double lossOf(Model& model, int64_t batch, std::vector<float*> values, const std::vector<float*>& labels) {
  Runner& runner = model.runner();
  checkPointers(batch, labels, runner.network.heads().size(), "label");
  values.insert(values.end(), labels.begin(), labels.end());
  Variable& sum = *runner.state.evaluation.variables[Sums::loss];
  runner.clear(sum);
  runOn(model, &Runner::evaluationPlan, batch, runner.network.fields(true), values);
  return runner.read(sum).values<float>()[0] / static_cast<double>(batch);
}

/// A B:C:H:W array as B * C sequences. Positions lie along H, or along W if H is 1, as for ids.
struct Sequence {
  explicit Sequence(const Dims& shape)
      : count(shape[0] * shape[1]),
        length(shape[2] > 1 ? shape[2] : shape[3]),
        width(shape[2] > 1 ? shape[3] : 1) {}

  int64_t offset(int64_t number, int64_t position) const { return (number * length + position) * width; }

  int64_t count;
  int64_t length;
  int64_t width;
};

std::vector<float*> pointersTo(std::vector<Array>& arrays) {
  std::vector<float*> pointers;
  for (Array& array : arrays) pointers.push_back(array.values<float>().data());
  return pointers;
}

/// The length that every input and output has.
int64_t sequenceLength(const Network& network) {
  const int64_t length = Sequence(batched(1, network.inputFields()[0].shape)).length;
  for (const Field& field : network.inputFields()) {
    if (Sequence(batched(1, field.shape)).length != length)
      throw InputError("incremental inference needs inputs of one length, but {} is not {} long",
                       toString(field), length);
  }
  for (const Dims& shape : network.resultShapes()) {
    if (shape[1] != length)
      throw InputError("incremental inference needs a row of output for each of the {} positions, not {}",
                       length, toColonString(shape));
  }
  return length;
}

/// Sets the positions from `first` on to `value`.
void pad(std::vector<Array>& inputs, int64_t first, float value) {
  for (Array& input : inputs) {
    const Sequence layout(input.shape());
    float* values = input.values<float>().data();
    for (int64_t i = 0; i < layout.count; ++i)
      std::fill(values + layout.offset(i, first), values + layout.offset(i + 1, 0), value);
  }
}

void checkCausal(const Array& output, const Array& otherwisePadded, int64_t known) {
  constexpr float tolerance = 1e-4F;
  const Sequence layout(output.shape());
  const auto agree = [](float a, float b) { return !(std::abs(a - b) > tolerance * (1 + std::abs(a))); };
  const float* values = output.values<float>().data();
  for (int64_t i = 0; i < layout.count; ++i) {
    if (!std::equal(values + layout.offset(i, 0), values + layout.offset(i, known),
                    otherwisePadded.values<float>().data() + layout.offset(i, 0), agree)) {
      throw InputError(
          "incremental inference needs a causal model, but an output depends on later positions; give "
          "attention a causal mask");
    }
  }
}

}  // namespace

std::vector<float*> Model::inference(unsigned int batch, const std::vector<float*>& inputs,
                                     const std::vector<float*>& labels) {
  const Network& network = runner().network;
  checkPointers(batch, inputs, network.inputFields().size(), "input");
  exchangeWeights();
  if (!labels.empty() && !network.heads().empty()) lastLoss_ = lossOf(*this, batch, inputs, labels);
  Plan& plan = runOn(*this, &Runner::inferencePlan, batch, network.inputFields(), inputs);
  outputs_.resize(network.resultShapes().size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Dims shape = batched(batch, network.resultShapes()[i]);
    if (outputs_[i].shape() != shape) outputs_[i] = Array(DType::f32, shape);
    plan.fetch(i, outputs_[i].bytes());
  }
  runner_->checkData();
  return pointersTo(outputs_);
}

// Nothing is cached but the inputs: each call runs the whole length, padded.
std::vector<float*> Model::incremental_inference(unsigned int batch, const std::vector<float*>& inputs,
                                                 const std::vector<float*>& /*labels*/,
                                                 unsigned int /*initialLength*/, unsigned int from,
                                                 unsigned int to, bool allPositions) {
  const Network& network = runner().network;
  checkPointers(batch, inputs, network.inputFields().size(), "input");
  const int64_t length = sequenceLength(network);
  if (from >= to || std::cmp_greater(to, length))
    throw InputError("from {} to {} is not a stretch of the model's {} positions", from, to, length);
  if (from == 0) {
    sequences_ = {};
    for (const Field& field : network.inputFields())
      sequences_.inputs.emplace_back(DType::f32, batched(batch, field.shape));
  } else if (std::cmp_greater(from, sequences_.length) || sequences_.inputs[0].shape()[0] != batch) {
    throw InputError("a batch of {} has not been given the positions before {}; start from 0", batch, from);
  }
  const std::vector<float*> kept = pointersTo(sequences_.inputs);
  for (size_t i = 0; i < kept.size(); ++i) {
    const Sequence layout(sequences_.inputs[i].shape());
    for (int64_t k = 0; k < layout.count; ++k)
      std::copy_n(inputs[i] + layout.offset(k, 0), (to - from) * layout.width,
                  kept[i] + layout.offset(k, from));
  }
  sequences_.length = from;

  std::vector<Array> otherwisePadded;
  if (from == 0 && std::cmp_less(to, length)) {
    pad(sequences_.inputs, to, 1);
    inference(batch, kept);
    otherwisePadded = outputs_;
  }
  pad(sequences_.inputs, to, 0);
  std::vector<float*> results = inference(batch, kept);
  for (size_t i = 0; i < otherwisePadded.size(); ++i) checkCausal(outputs_[i], otherwisePadded[i], to);
  sequences_.length = to;

  for (size_t i = 0; i < results.size(); ++i) {
    const Sequence layout(outputs_[i].shape());
    const float* all = results[i];
    if (!allPositions) results[i] = new float[layout.count * layout.width];
    for (int64_t k = 0; k < layout.count; ++k) {
      if (!allPositions) {
        std::copy_n(all + layout.offset(k, to - 1), layout.width, results[i] + k * layout.width);
      } else if (from > 0) {
        std::copy(all + layout.offset(k, from), all + layout.offset(k, to), results[i] + layout.offset(k, 0));
      }
    }
  }
  return results;
}

}  // namespace trestle
