#include "convert/folder.h"

#include <ostream>
#include <set>

#include "convert/hugging_face_json.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using StoredTensors = std::map<std::string, StoredTensor>;

StoredTensors mapShards(ModelFiles& files, const fs::path& index) {
  const std::map<std::string, std::string> shards = parseFile(index, shardsInIndex);
  std::set<std::string> names;
  for (const auto& [tensor, shard] : shards) {
    if (!isPlainName(shard) || !shard.ends_with(".safetensors"))
      throw InputError(
          "{}: the shard '{:.200}' must be the plain name of a .safetensors file in the same folder",
          index.string(), shard);
    names.insert(shard);
  }
  StoredTensors tensors;
  for (const std::string& shard : names) {
    const std::optional<fs::path> path = files.find(shard);
    if (!path) files.throwMissing(shard, "its index lists that shard");
    for (auto& [name, tensor] : mapSafetensors(*path)) {
      const auto listed = shards.find(name);
      if (listed == shards.end() || listed->second != shard)
        throw InputError("{} has the tensor {}, which the index does not put there", path->string(), name);
      tensors.emplace(name, std::move(tensor));
    }
  }
  return tensors;
}

}  // namespace

StoredTensors mapTensors(ModelFiles& files) {
  if (const auto whole = files.find("model.safetensors")) return mapSafetensors(*whole);
  const std::optional<fs::path> index = files.find("model.safetensors.index.json");
  if (!index)
    files.throwMissing("model.safetensors",
                       "weights in other formats, such as pytorch_model.bin, are not read");
  return mapShards(files, *index);
}

void createFolder(const fs::path& folder) {
  std::error_code problem;
  fs::create_directories(folder, problem);
  if (problem) throw InputError("cannot create {}: {}", folder.string(), problem.message());
}

void writeText(const fs::path& path, const std::string& text) {
  writeAtomically(path, [&](std::ostream& out) { out << text; });
}

}  // namespace trestle
