#include "convert/convert.h"

#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "formats/file.h"

namespace trestle::cli {

void convertModel(const Options& options) {
  namespace fs = std::filesystem;
  const fs::path target = options.converted;
  const std::string ending = toLower(target.extension().string());
  for (const char* other : {".bin", ".gguf", ".ini", ".onnx", ".tflite"}) {
    if (ending == other)
      throw InputError(
          "{}: convert writes a .safetensors checkpoint or a Hugging Face folder, and no {} file",
          options.converted, other);
  }
  if (ending == ".safetensors") {
    checkWritable(target);
    if (fs::exists(target))
      throw InputError("{} is already there; remove it, or choose another name", options.converted);
    openTrainedModel(options)->save(target);
  } else {
    saveHuggingFace(*openTrainedModel(options), target);
  }
  if (options.json) {
    printJson({{"output", options.converted}});
  } else {
    print("wrote " + options.converted);
  }
}

}  // namespace trestle::cli
