// The commands that write a model: new and convert.
#include "convert/convert.h"

#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "convert/weights.h"
#include "formats/file.h"
#include "model/starter.h"

namespace trestle::cli {

void newModel(const Options& options) {
  if (!toLower(options.starter).ends_with(".ini"))
    throw InputError("{}: the name must end in .ini; give an array's labels with --labels", options.starter);
  checkNewFile(options.starter);
  const std::string text = starterModel(options.data, options.labels, options.starter);
  writeAtomically(options.starter,
                  [&](std::ostream& out) { writeBytes(out, std::as_bytes(std::span(text))); });
  print(text.substr(2, text.find('\n') - 2));
  print(fmt::format("wrote {}; read it, and then run `trestle train` on it", options.starter));
}

void convertModel(const Options& options) {
  namespace fs = std::filesystem;
  const fs::path target = options.converted;
  const std::string ending = endingOf(target);
  for (const char* other : {".bin", ".ini", ".tflite"}) {
    if (ending == other)
      throw InputError(
          "{}: convert writes a .safetensors checkpoint, a .gguf or .onnx file or a Hugging Face folder, and "
          "no {} file",
          options.converted, other);
  }
  checkFormat(target, options.tensorType);  // Before any download.
  if (options.forTorch && ending != ".safetensors")
    throw InputError("{}: for PyTorch, write a .safetensors file with --for-torch", options.converted);
  if (ending == ".safetensors" || ending == ".gguf" || ending == ".onnx") checkNewFile(target);
  Json result{{"output", options.converted}};
  std::string detail;
  if (ending == ".safetensors" && isTorchFile(options.model)) {
    repackTorchFile(options.model, target);
  } else if (options.forTorch) {
    saveTorchWeights(*openTrainedModel(options), target);
  } else {
    for (const auto& [type, count] : saveModel(*openTrainedModel(options), target, options.tensorType)) {
      result["tensors"][type] = count;
      detail += fmt::format("{} {} {}", detail.empty() ? ", with tensors:" : ",", count, type);
    }
  }
  if (options.json) {
    printJson(result);
  } else {
    print("wrote " + options.converted + detail);
  }
}

}  // namespace trestle::cli
