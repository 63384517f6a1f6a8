// Saving and loading a model in each of its formats.
#include <algorithm>

#include "formats/file.h"
#include "formats/ini.h"
#include "model/checkpoint.h"
#include "model/model.h"
#include "model/replicas.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using enum ModelFormat;

ModelFormat formatOf(const fs::path& path) {
  const std::string ending = endingOf(path);
  if (ending == ".ini") return MODEL_FORMAT_INI;
  return ending == ".bin" ? MODEL_FORMAT_BIN : MODEL_FORMAT_SAFETENSORS;
}

InputError unsupported(const fs::path& path) {
  return InputError(
      "{}: the formats are BIN, INI, INI_WITH_BIN and SAFETENSORS; FLATBUFFER, ONNX and QNN are "
      "not supported",
      path.string());
}

}  // namespace

int Model::loadFromConfig(const fs::path& path, const std::vector<std::string>& overrides) {
  const std::string ending = endingOf(path);
  if (ending == ".bin")
    throw InputError("{} holds only weights; give the model's INI file, and this as its weights",
                     path.string());
  if (path.filename() == "config.json")
    throw InputError("{} is no INI file; for a Hugging Face model, give its folder", path.string());
  if (ending == ".tflite") throw InputError("{}: {}", path.string(), noForeignModels);
  if (ending == ".onnx")
    throw InputError("{}: open an ONNX file with loadModel, or name it as a backbone in an INI file",
                     path.string());
  const bool isCheckpoint = ending == ".safetensors";
  Description description = isCheckpoint ? readDescription(path) : readIni(path, overrides);
  for (size_t i = 0; isCheckpoint && i < overrides.size(); ++i) applyOverride(description, overrides[i]);
  if (std::ranges::all_of(description, isReservedSection, &Section::name) && layers_.empty()) {
    throw InputError("{} has no layers; add a section with a type for each", path.string());
  }
  apply(description);
  if (isCheckpoint) load(path);
  loadedFromConfig_ = true;
  return 0;
}

void Model::save(const fs::path& path) { save(path, formatOf(path)); }

void Model::load(const fs::path& path) {
  const std::string ending = endingOf(path);
  if (ending == ".pt" || ending == ".pth" || ending == ".keras" || ending == ".h5")
    throw InputError("{} is another framework's file; load it with loadWeights", path.string());
  load(path, formatOf(path));
}

void Model::save(const fs::path& path, ModelFormat format) {
  exchangeWeights();
  onFirstWithWholeSlots(runner_.get(), [&] {
    switch (format) {
      case MODEL_FORMAT_BIN:
      case MODEL_FORMAT_SAFETENSORS: saveCheckpoint(*this, path, format == MODEL_FORMAT_BIN); break;
      case MODEL_FORMAT_INI:
      case MODEL_FORMAT_INI_WITH_BIN: saveIni(path, format == MODEL_FORMAT_INI_WITH_BIN); break;
      default: throw unsupported(path);
    }
  });
}

void Model::load(const fs::path& path, ModelFormat format) {
  switch (format) {
    case MODEL_FORMAT_BIN:
    case MODEL_FORMAT_SAFETENSORS:
      exchangeWeights();
      loadCheckpoint(*this, path, format == MODEL_FORMAT_BIN);
      exchangeWeights();
      ownFiles_ = {path};
      break;
    case MODEL_FORMAT_INI:
    case MODEL_FORMAT_INI_WITH_BIN:
      if (runner_) throw InputError("{} describes a model, and this one is already compiled", path.string());
      loadFromConfig(path);
      if (format == MODEL_FORMAT_INI_WITH_BIN) awaitedWeights_ = fs::absolute(*savePath);
      break;
    default: throw unsupported(path);
  }
}

void Model::saveIni(const fs::path& path, bool withWeights) {
  if (fs::is_regular_file(path))
    throw InputError("{} is already there; remove it, or choose another name", path.string());
  const fs::path weights = fs::path(path).replace_extension(".bin");
  if (withWeights && weights == path)
    throw InputError("{} would name both the INI file and its weights; end it in .ini", path.string());
  for (const auto& layer : layers_) layer->checkRegistered();

  Description sections = portableDescription(*this, path);
  Section& own = sections.front();
  own.settings = describe().settings;
  for (const Property<fs::path>* key : {&savePath, &saveBestPath}) {
    if (key->has()) own.set({key->key, fs::proximate(fs::absolute(**key), fs::absolute(path).parent_path())});
  }
  if (withWeights) own.set({savePath.key, weights.filename()});
  const std::string text = namingFile(path, [&] { return toIni(sections); });
  if (withWeights) saveCheckpoint(*this, weights, true);
  writeAtomically(path, [&](std::ostream& out) { writeBytes(out, std::as_bytes(std::span(text))); });
}

}  // namespace trestle
