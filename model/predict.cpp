#include "model/predict.h"

#include <cmath>
#include <numeric>

#include "data/classes.h"
#include "data/images.h"
#include "formats/csv.h"
#include "formats/file.h"
#include "formats/image.h"
#include "formats/npy.h"
#include "model/datasets.h"
#include "model/inference.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

constexpr int64_t mostConfusedClasses = 4096;

std::string nameOf(const std::vector<std::string>& names, int64_t number) {
  return number < std::ssize(names) ? names[number] : std::to_string(number);
}

std::unique_ptr<Samples> openFiles(Model& model, const DataProfile& profile,
                                   const std::vector<fs::path>& files) {
  const std::vector<Field> inputs = namedFields(model, profile, false);
  if (files.empty()) throw InputError("there are no files to predict for");
  if (std::ranges::all_of(files, hasImageEnding)) {
    if (!inputs[0].known.columns.empty())
      throw InputError(
          "the model was trained on a table, whose scale an image may not have; give it a table");
    return samplesFromImages({files.begin(), files.end()}, inputs);
  }
  if (files.size() == 1 && hasTableEnding(files[0])) {
    const std::unique_ptr<Dataset> table = createDataset("csv");
    table->set({"path", files[0].string()});
    return table->open(inputs, 0);
  }
  std::vector<NamedArray> arrays;
  for (const fs::path& file : files) {
    if (hasImageEnding(file) || hasTableEnding(file)) continue;
    try {
      arrays.push_back({file.string(), readNpy(file)});
    } catch (const InputError& problem) {
      if (endingOf(file) == ".npy") throw;
      throw InputError("{}; inputs are PNG, JPEG or BMP images, a .csv table, or .npy arrays",
                       problem.what());
    }
  }
  if (arrays.size() < files.size())
    throw InputError("give images, or one table, or .npy arrays, and not a mixture");
  std::unique_ptr<Samples> samples = samplesFromArrays(std::move(arrays), inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (samples->columns()[i].encoding == Column::Encoding::pixels && !inputs[i].known.columns.empty()) {
      throw InputError(
          "{} holds bytes, which are scaled to 0..1, but the model was trained on a table; save floats on "
          "the table's scale",
          files[i].string());
    }
  }
  return samples;
}

/// All but the values.
Prediction describeOutput(const Network& network, const DataProfile& profile, int layer) {
  if (layer < 0) return {};
  const Dims& shape = network.shape(layer);
  const auto head = std::ranges::find(network.heads(), layer, &Head::layer);
  const std::string link =
      head != network.heads().end() ? head->link : network.layerAt(layer).activation.valueOr("none");
  const Names& names = profile.of({network.site(layer)->layer, shape, Field::Role::values}).names;
  const bool probabilities = link == "softmax" || link == "sigmoid";
  const bool byColumn = names.classes.empty() && std::ssize(names.columns) == shape.count() &&
                        (!probabilities || shape.count() > 1);
  return {.layer = network.site(layer)->layer,
          .classifies = shape.count() == shape[-1] && (probabilities || !names.classes.empty()),
          .probabilities = probabilities,
          .names = byColumn ? names.columns : names.classes};
}

int64_t largestIn(std::span<const float> row) {
  return row.size() == 1 ? static_cast<int64_t>(row[0] >= 0.5F) : std::ranges::max_element(row) - row.begin();
}

/// -1 for a label of zeros, as pads a sequence.
int64_t classIn(std::span<const float> label) {
  const double total = std::accumulate(label.begin(), label.end(), 0.0);
  if (label.size() > 1 && total == 0) return -1;
  if (*std::ranges::min_element(label) < 0 || (label.size() == 1 ? total > 1 : std::abs(total - 1) > 1e-2))
    throw InputError("a confusion matrix needs labels with one class each, but one adds up to {}", total);
  return largestIn(label);
}

}  // namespace

std::vector<Guess> Prediction::likeliest(int64_t sample, int64_t count) const {
  if (sample < 0 || sample >= values.shape()[0])
    throw InputError("there is no sample {} among {}", sample, values.shape()[0]);
  if (!classifies) return {};
  const std::span<const float> row =
      values.values<float>().subspan(sample * values.shape()[-1], values.shape()[-1]);
  // Negated to sort upwards, so that a tie goes to the first class, as it does in the accuracy.
  std::vector<std::pair<float, int64_t>> ranking;
  for (const float value :
       row.size() == 1 ? std::vector{1 - row[0], row[0]} : std::vector(row.begin(), row.end())) {
    if (std::isnan(value))
      throw Error("the output for sample {} is NaN; look for such values in the inputs and the weights",
                  sample);
    ranking.emplace_back(-value, ranking.size());
  }
  const auto end = ranking.begin() + std::clamp<int64_t>(count, 0, std::ssize(ranking));
  std::ranges::partial_sort(ranking, end);
  std::vector<Guess> guesses;
  for (const auto& [negated, number] : std::span(ranking.begin(), end))
    guesses.push_back({nameOf(names, number), -negated});
  return guesses;
}

std::unique_ptr<Samples> openInputs(Model& model, const std::vector<fs::path>& files) {
  return openFiles(model, profileOf(model, true), files);
}

Predictions predict(Model& model, const std::vector<fs::path>& files) {
  const DataProfile profile = profileOf(model, true);
  const std::unique_ptr<Samples> samples = openFiles(model, profile, files);
  Predictions predictions;
  for (int64_t i = 0; i < samples->size(); ++i) predictions.samples.push_back(samples->placeOf(i));
  std::vector<Array> outputs = infer(model, *samples);
  for (size_t i = 0; const int layer : model.runner().network.resultLayers())
    predictions.outputs.emplace_back(describeOutput(model.runner().network, profile, layer)).values =
        std::move(outputs[i++]);
  return predictions;
}

Confusion confusionMatrix(Model& model, DatasetMode mode) {
  const std::unique_ptr<Samples> samples = openSamples(model, mode);
  const Network& network = model.runner().network;
  const Field label = network.labelFields()[0];
  const std::vector<int> layers = network.resultLayers();
  const size_t output = std::ranges::find(layers, network.heads()[0].layer) - layers.begin();
  const int64_t width = label.shape[-1];
  const int64_t count = classCount(label);
  if (output == layers.size() || (width == 1 && label.role != Field::Role::binary) ||
      count > mostConfusedClasses)
    throw InputError("a confusion matrix needs 2 to {} classes, and not {}", mostConfusedClasses,
                     toString(label));

  const size_t column = network.inputFields().size();
  std::vector<std::string> names = describeOutput(network, profileOf(model, false), layers[output]).names;
  if (names.empty()) names = samples->names[column].classes;
  Confusion confusion{{}, std::vector(count, std::vector<int64_t>(count))};
  for (int64_t number = 0; number < count; ++number) confusion.classes.push_back(nameOf(names, number));

  const Column& stored = samples->columns()[column];
  inferBatches(model, *samples, [&](Plan& plan, const Batch& batch) {
    Array predicted(DType::f32, {batch.size * label.shape.count()});
    plan.fetch(output, predicted.bytes());
    Array raw(stored.dtype, {batch.size * stored.shape.count()});
    std::ranges::copy(batch.columns[column], raw.bytes().begin());
    std::vector<float> labels = raw.toVector();
    for (float& value : labels) value /= stored.encoding == Column::Encoding::pixels ? 255 : 1;
    for (int64_t row = 0; row * width < predicted.count(); ++row) {
      const int64_t actual = stored.encoding == Column::Encoding::classIds
                                 ? static_cast<int64_t>(labels[row])
                                 : classIn(std::span(labels).subspan(row * width, width));
      if (actual >= 0)
        ++confusion.counts[actual][largestIn(predicted.values<float>().subspan(row * width, width))];
    }
  });
  return confusion;
}

}  // namespace trestle
