#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "formats/file.h"
#include "formats/npy.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

namespace fs = std::filesystem;

/// Throws unless writing there loses nothing but an earlier result.
void checkOutput(const std::string& path, const std::vector<std::string>& others) {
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

}  // namespace

void predict(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const size_t count = model->runner().network.resultShapes().size();
  if (options.outputs.size() != count)
    throw InputError("the model has {} outputs, so give --output that many times, not {}", count,
                     options.outputs.size());
  std::vector<std::string> taken = options.inputs;
  for (const std::string& path : options.outputs) {
    checkOutput(path, taken);
    taken.push_back(path);
  }
  std::vector<NamedArray> inputs;
  inputs.reserve(options.inputs.size());
  for (const std::string& path : options.inputs) inputs.push_back({path, readNpy(path)});
  const std::vector<Array> outputs = model->inferenceNamed(std::move(inputs));
  for (size_t i = 0; i < count; ++i) {
    const Dims& shape = outputs[i].shape();
    writeNpy(options.outputs[i], outputs[i]);
    if (!std::ranges::all_of(outputs[i].values<float>(), [](float value) { return std::isfinite(value); })) {
      warn(options.outputs[i] +
           " holds NaN or infinite values; look for such values in the inputs and the weights");
    }
    if (options.json) {
      printJson({{"output", options.outputs[i]}, {"shape", std::vector(shape.begin(), shape.end())}});
    } else {
      print(fmt::format("wrote {}, {}", options.outputs[i], toColonString(shape)));
    }
  }
}

}  // namespace trestle::cli
