// Models from and to other programs' formats. docs/importing.md says what is supported.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace trestle {

class Model;

/// Called as a file arrives, first with no bytes done. `total` is 0 if it is not known.
using DownloadWatcher = std::function<void(const std::string& file, int64_t done, int64_t total)>;

/// Whether `source` is a Hugging Face folder or a model's name on the hub, which bring their own weights.
bool isImported(const std::string& source);

/// Opens either of those, an INI file or a checkpoint. Each override is "SECTION.KEY=VALUE".
std::unique_ptr<Model> loadModel(const std::string& source, const std::vector<std::string>& overrides = {},
                                 const DownloadWatcher& watcher = {});

/// Writes a folder that `transformers` loads, where there is none or an empty one. Throws InputError, naming
/// a layer, unless the model computes just what one of the supported architectures does.
void saveHuggingFace(Model& model, const std::filesystem::path& folder);

}  // namespace trestle
