#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "formats/csv.h"
#include "formats/file.h"
#include "formats/npy.h"
#include "model/predict.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

namespace fs = std::filesystem;

/// Throws unless writing there loses nothing but an earlier result.
void checkOutput(const std::string& path, const std::vector<std::string>& others) {
  if (hasTableEnding(path))
    throw InputError("--output writes a .npy array, not a table like {}; leave it out to print the results",
                     path);
  checkWritable(path);
  std::error_code ignored;
  const auto isSame = [&](const std::string& other) {
    return fs::equivalent(other, path, ignored) ||
           fs::absolute(other).lexically_normal() == fs::absolute(path).lexically_normal();
  };
  if (std::ranges::any_of(others, isSame))
    throw InputError("--output {} would replace another file of this command; choose another name", path);
  if (fs::is_regular_file(path) && fs::file_size(path) > 0 &&
      !MappedFile(path).text().starts_with("\x93NUMPY")) {
    throw InputError("--output {} would replace a file that is not a .npy array; choose another name", path);
  }
}

void writeOutput(const std::string& path, const Array& values, bool json) {
  const Dims& shape = values.shape();
  writeNpy(path, values);
  if (!std::ranges::all_of(values.values<float>(), [](float value) { return std::isfinite(value); }))
    warn(path + " holds NaN or infinite values; look for such values in the inputs and the weights");
  if (json) {
    printJson({{"output", path}, {"shape", std::vector(shape.begin(), shape.end())}});
  } else {
    print(fmt::format("wrote {}, {}", path, toColonString(shape)));
  }
}

std::span<const float> valuesOf(const Prediction& output, int64_t sample) {
  const int64_t count = output.values.count() / output.values.shape()[0];
  return output.values.values<float>().subspan(sample * count, count);
}

Json toFields(const Prediction& output, int64_t sample, int top) {
  Json fields = Json::object();
  const std::string measure = output.probabilities ? "probability" : "score";
  for (const Guess& guess : output.likeliest(sample, top)) {
    const Json entry{{"class", guess.name}, {measure, guess.value}};
    if (fields.empty()) fields = entry;
    fields["top"].push_back(entry);
  }
  const std::span<const float> values = valuesOf(output, sample);
  if (!output.classifies) fields["values"] = std::vector(values.begin(), values.end());
  return fields;
}

std::string toText(const Prediction& output, int64_t sample, int top) {
  constexpr size_t mostShown = 16;
  std::vector<std::string> parts;
  for (const Guess& guess : output.likeliest(sample, top)) {
    parts.push_back(output.probabilities ? fmt::format("{} {:.1f}%", guess.name, 100 * guess.value)
                                         : fmt::format("{} {:.4g}", guess.name, guess.value));
  }
  const std::span<const float> values =
      output.classifies ? std::span<const float>() : valuesOf(output, sample);
  for (size_t i = 0; i < std::min(values.size(), mostShown); ++i)
    parts.push_back(fmt::format("{}{:.6g}", i < output.names.size() ? output.names[i] + " " : "", values[i]));
  if (values.size() > mostShown)
    parts.push_back(fmt::format("... (all {} with --json or --output)", values.size()));
  return join(parts, "  ");
}

/// A line for each sample and output.
void printPredictions(const Predictions& predictions, const Options& options) {
  const bool several = predictions.outputs.size() > 1;
  for (int64_t sample = 0; sample < std::ssize(predictions.samples); ++sample) {
    for (const Prediction& output : predictions.outputs) {
      const std::string& source = predictions.samples[sample];
      if (options.json) {
        Json line{{"input", source}, {"layer", output.layer}};
        line.update(toFields(output, sample, options.top));
        printJson(line);
      } else {
        print(fmt::format("{}  {}{}", source, several ? "[" + output.layer + "]  " : "",
                          toText(output, sample, options.top)));
      }
    }
  }
}

}  // namespace

void predict(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const size_t count = model->runner().network.resultShapes().size();
  if (!options.outputs.empty() && options.outputs.size() != count)
    throw InputError("the model has {} outputs, so give --output that many times, not {}", count,
                     options.outputs.size());
  if (options.inputs.size() > 1 && !options.moreInputs.empty())
    throw InputError("give --input once before all the files, or before each of them");
  std::vector<std::string> taken = options.inputs;
  taken.insert(taken.end(), options.moreInputs.begin(), options.moreInputs.end());
  const std::vector<fs::path> inputs(taken.begin(), taken.end());
  for (const std::string& path : options.outputs) {
    checkOutput(path, taken);
    taken.push_back(path);
  }
  const Predictions predictions = trestle::predict(*model, inputs);
  for (size_t i = 0; i < options.outputs.size(); ++i)
    writeOutput(options.outputs[i], predictions.outputs[i].values, options.json);
  if (options.outputs.empty()) printPredictions(predictions, options);
}

}  // namespace trestle::cli
