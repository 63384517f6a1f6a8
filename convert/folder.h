// The files of a Hugging Face folder, whatever its architecture.
#pragma once

#include "convert/model_files.h"
#include "formats/mapped_safetensors.h"

namespace trestle {

constexpr int64_t textLimit = int64_t{64} << 20;

template <class Parse>
auto parseFile(const std::filesystem::path& path, const Parse& parse) {
  const std::string text = readFile(path, textLimit);
  return namingFile(path, [&] { return parse(text); });
}

/// The weights, whole or in shards, from safetensors or else from PyTorch's own files.
std::map<std::string, StoredTensor> mapTensors(ModelFiles& files);

void createFolder(const std::filesystem::path& folder);
void writeText(const std::filesystem::path& path, const std::string& text);

}  // namespace trestle
