#include "convert/convert.h"

#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "convert/keras.h"
#include "convert/onnx/onnx.h"
#include "formats/gguf.h"

namespace trestle::cli {

void convertModel(const Options& options) {
  namespace fs = std::filesystem;
  const fs::path target = options.converted;
  const std::string ending = toLower(target.extension().string());
  for (const char* other : {".bin", ".ini", ".tflite"}) {
    if (ending == other)
      throw InputError(
          "{}: convert writes a .safetensors checkpoint, a .gguf or .onnx file or a Hugging Face folder, and "
          "no {} file",
          options.converted, other);
  }
  if (isTorchFile(target) || isKerasFile(target) || (options.forTorch && ending != ".safetensors")) {
    throw InputError("{}: for PyTorch, write a .safetensors file with --for-torch; for others, an .onnx file",
                     options.converted);
  }
  if (!options.tensorType.empty()) {
    if (ending != ".gguf")
      throw InputError("--type is only for a .gguf file, and {} is none", options.converted);
    ggufType(options.tensorType);  // Throws before any download.
  }
  if (ending == ".safetensors" || ending == ".gguf" || ending == ".onnx") checkNewFile(target);
  Json result{{"output", options.converted}};
  std::string detail;
  if (ending == ".safetensors" && isTorchFile(options.model)) {
    repackTorchFile(options.model, target);
  } else if (options.forTorch) {
    saveTorchWeights(*openTrainedModel(options), target);
  } else if (ending == ".safetensors") {
    openTrainedModel(options)->save(target);
  } else if (ending == ".onnx") {
    saveOnnx(*openTrainedModel(options), target);
  } else if (ending == ".gguf") {
    for (const auto& [type, count] : saveGguf(*openTrainedModel(options), target, options.tensorType)) {
      result["tensors"][type] = count;
      detail += fmt::format("{} {} {}", detail.empty() ? ", with tensors:" : ",", count, type);
    }
  } else {
    saveHuggingFace(*openTrainedModel(options), target);
  }
  if (options.json) {
    printJson(result);
  } else {
    print("wrote " + options.converted + detail);
  }
}

}  // namespace trestle::cli
