#include "convert/convert.h"

#include "convert/gguf.h"
#include "convert/hub.h"
#include "convert/hugging_face.h"
#include "convert/keras.h"
#include "convert/onnx/onnx.h"
#include "engine/ranks.h"
#include "formats/file.h"
#include "formats/gguf.h"
#include "formats/torch_file.h"
#include "model/model.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

class LocalFolder final : public ModelFiles {
 public:
  using ModelFiles::ModelFiles;

  std::optional<fs::path> find(const std::string& file) override {
    std::error_code ignored;
    const fs::path path = fs::path(name) / file;
    // A link that leads nowhere counts, so that reading it gives the reason.
    return fs::exists(fs::symlink_status(path, ignored)) ? std::optional(path) : std::nullopt;
  }
};

bool isFolder(const std::string& source) {
  std::error_code ignored;
  return fs::is_directory(source, ignored);
}

bool isGguf(const std::string& source) { return toLower(source).ends_with(".gguf"); }

fs::path fetch(const fs::path& name, const DownloadWatcher& watcher) {
  HubModel hub(name.parent_path(), watcher);
  const std::optional<fs::path> path = hub.find(name.filename());
  if (!path) hub.throwMissing(name.filename(), "check the name of the file");
  return *path;
}

bool isOnnx(const std::string& source) { return toLower(source).ends_with(".onnx") && !isFolder(source); }

}  // namespace

bool isImported(const std::string& source) {
  std::error_code ignored;
  return isOnnx(source) || isKerasFile(source) || isFolder(source) || isGguf(source) ||
         (isHubName(source) && !fs::exists(fs::symlink_status(source, ignored)));
}

std::unique_ptr<Model> loadModel(const std::string& source, const std::vector<std::string>& overrides,
                                 const DownloadWatcher& watcher) {
  std::unique_ptr<Model> model = createModel();
  refuseSavedModel(source);
  if (isTorchFile(source)) {
    mapTorchFile(source);  // Has more to say of a TorchScript program.
    throw InputError("{} holds only weights; give the model's INI file, and this as its weights", source);
  }
  if (isKerasFile(source)) {
    loadKeras(*model, source, overrides);
  } else if (isOnnx(source)) {
    loadOnnx(*model, source, overrides);
  } else if (isFolder(source)) {
    LocalFolder folder(source);
    loadHuggingFace(*model, folder, overrides);
  } else if (isGguf(source)) {
    loadGguf(*model, isHubFile(source) ? fetch(source, watcher) : fs::path(source), overrides);
  } else if (isImported(source)) {
    HubModel hub(source, watcher);
    loadHuggingFace(*model, hub, overrides);
    hub.warnOfGaps();
  } else {
    model->loadFromConfig(source, overrides);
  }
  return model;
}

void checkFormat(const fs::path& path, const std::string& type) {
  if (isTorchFile(path) || isKerasFile(path))
    throw InputError("{}: for PyTorch, write a .safetensors file with --for-torch; for others, an .onnx file",
                     path.string());
  if (type.empty()) return;
  if (!isGguf(path)) throw InputError("--type is only for a .gguf file, and {} is none", path.string());
  ggufType(type);
}

std::map<std::string, int64_t> saveModel(Model& model, const fs::path& path, const std::string& type) {
  checkFormat(path, type);
  const std::string ending = endingOf(path);
  std::map<std::string, int64_t> tensors;
  if (ending == ".safetensors" || ending == ".bin" || ending == ".ini") {
    model.save(path);
    return tensors;
  }
  Ranks::world().onFirst("a save", [&] {
    if (ending == ".gguf") {
      tensors = saveGguf(model, path, type);
    } else if (ending == ".onnx") {
      saveOnnx(model, path);
    } else {
      saveHuggingFace(model, path);
    }
  });
  return tensors;
}

}  // namespace trestle
