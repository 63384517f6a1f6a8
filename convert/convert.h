// Models from and to other programs' formats. docs/importing.md says what is supported.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace trestle {

class Model;

/// Called as a file arrives, first with no bytes done. `total` is 0 if it is not known.
using DownloadWatcher = std::function<void(const std::string& file, int64_t done, int64_t total)>;

/// Whether `source` is a GGUF or ONNX file, a Hugging Face folder or a name on the hub, which bring their own
/// weights.
bool isImported(const std::string& source);

/// Opens any of those, an INI file or a checkpoint. Each override is "SECTION.KEY=VALUE".
std::unique_ptr<Model> loadModel(const std::string& source, const std::vector<std::string>& overrides = {},
                                 const DownloadWatcher& watcher = {});

/// By the ending: .onnx, .gguf, what Model::save takes, or else a Hugging Face folder. `type` and the result
/// are as for saveGguf.
std::map<std::string, int64_t> saveModel(Model& model, const std::filesystem::path& path,
                                         const std::string& type = "");
/// Throws InputError if saveModel would refuse these, whatever the model.
void checkFormat(const std::filesystem::path& path, const std::string& type = "");

/// Writes a folder that `transformers` loads, where there is none or an empty one. Throws InputError, naming
/// a layer, unless the model computes just what one of the supported architectures does.
void saveHuggingFace(Model& model, const std::filesystem::path& folder);
/// The same for a GGUF file, which is replaced atomically. `type`, such as "Q4_0", is for the matrices;
/// without it each keeps the type of the file that it is still read from, or else is F32. Returns how many
/// tensors have each type.
std::map<std::string, int64_t> saveGguf(Model& model, const std::filesystem::path& path,
                                        const std::string& type = "");

}  // namespace trestle
