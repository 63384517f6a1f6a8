#include "model/inference.h"

#include "model/datasets.h"
#include "model/interruption.h"
#include "model/runner.h"

namespace trestle {
namespace {

thread_local const Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, this)) {}
Interruptible::~Interruptible() { innermost = outer_; }

void Interruptible::check() {
  if (innermost) innermost->check_();
}

void inferBatches(Model& model, const Samples& samples, const std::function<void(Plan&, const Batch&)>& use) {
  model.exchangeWeights();
  Runner& runner = model.runner();
  std::vector<Column> inputs = normalized(model, samples.columns());
  inputs.resize(runner.network.inputFields().size());
  Loader loader(samples, {.batchSize = *model.batchSize});
  while (const Batch* batch = loader.next()) {
    Interruptible::check();
    Plan& plan = runner.inferencePlan({batch->size, inputs});
    for (size_t i = 0; i < inputs.size(); ++i) plan.feed(i, batch->columns[i]);
    plan.run();
    use(plan, *batch);
  }
  runner.checkData();
}

std::vector<Array> infer(Model& model, const Samples& samples) {
  std::vector<Array> outputs;
  for (const Dims& shape : model.runner().network.resultShapes())
    outputs.emplace_back(DType::f32, batched(samples.size(), shape));
  int64_t first = 0;
  inferBatches(model, samples, [&](Plan& plan, const Batch& batch) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const size_t sampleBytes = outputs[i].bytes().size() / samples.size();
      plan.fetch(i, outputs[i].bytes().subspan(first * sampleBytes, batch.size * sampleBytes));
    }
    first += batch.size;
  });
  return outputs;
}

std::vector<Array> Model::inference(std::vector<Array> inputs) {
  std::vector<NamedArray> named;
  named.reserve(inputs.size());
  for (Array& input : inputs) named.push_back({fmt::format("input {}", named.size()), std::move(input)});
  return inferenceNamed(std::move(named));
}

std::vector<Array> Model::inferenceNamed(std::vector<NamedArray> inputs) {
  return infer(*this, *samplesFromArrays(std::move(inputs), runner().network.inputFields()));
}

}  // namespace trestle
