#include <numeric>

#include "model/model.h"
#include "model/runner.h"

namespace trestle {

std::vector<Array> Model::inference(std::vector<Array> inputs) {
  std::vector<NamedArray> named;
  named.reserve(inputs.size());
  for (Array& input : inputs) named.push_back({fmt::format("input {}", named.size()), std::move(input)});
  return inferenceNamed(std::move(named));
}

std::vector<Array> Model::inferenceNamed(std::vector<NamedArray> inputs) {
  const std::unique_ptr<Samples> samples =
      samplesFromArrays(std::move(inputs), runner().network.inputFields());
  std::vector<Array> outputs;
  for (const Dims& shape : runner_->network.resultShapes())
    outputs.emplace_back(DType::f32, Dims{samples->size(), shape[0], shape[1], shape[2]});

  std::vector<std::byte> column;
  for (int64_t first = 0; first < samples->size(); first += *batchSize) {
    std::vector<int64_t> indices(std::min(*batchSize, samples->size() - first));
    std::iota(indices.begin(), indices.end(), first);
    Plan& plan = runner_->inferencePlan({std::ssize(indices), samples->columns()});
    for (size_t i = 0; i < samples->columns().size(); ++i) {
      column.resize(indices.size() * samples->columns()[i].sampleBytes());
      samples->gather(indices, i, column.data());
      plan.feed(i, column);
    }
    plan.run();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const size_t sampleBytes = outputs[i].bytes().size() / samples->size();
      plan.fetch(i, outputs[i].bytes().subspan(first * sampleBytes, indices.size() * sampleBytes));
    }
  }
  runner_->checkIds();
  return outputs;
}

}  // namespace trestle
