#include "convert/folder.h"

#include <ostream>
#include <set>

#include "convert/hugging_face_json.h"
#include "formats/torch_file.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using StoredTensors = std::map<std::string, StoredTensor>;

struct Format {
  std::string_view stem;
  std::string_view ending;
  StoredTensors (*map)(const fs::path&);
};
constexpr std::array formats{
    Format{"model", ".safetensors", [](const std::filesystem::path& path) { return mapSafetensors(path); }},
    Format{"pytorch_model", ".bin", mapTorchFile}};

StoredTensors mapShards(ModelFiles& files, const fs::path& index, const Format& format) {
  const std::map<std::string, std::string> shards = parseFile(index, shardsInIndex);
  std::set<std::string> names;
  for (const auto& [tensor, shard] : shards) {
    if (!isPlainName(shard) || !shard.ends_with(format.ending))
      throw InputError("{}: the shard '{:.200}' must be the plain name of a {} file in the same folder",
                       index.string(), shard, format.ending);
    names.insert(shard);
  }
  StoredTensors tensors;
  for (const std::string& shard : names) {
    const std::optional<fs::path> path = files.find(shard);
    if (!path) files.throwMissing(shard, "its index lists that shard");
    for (auto& [name, tensor] : format.map(*path)) {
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
  for (const Format& format : formats) {
    const std::string name = fmt::format("{}{}", format.stem, format.ending);
    if (const auto whole = files.find(name)) return format.map(*whole);
    if (const auto index = files.find(name + ".index.json")) return mapShards(files, *index, format);
  }
  files.throwMissing("model.safetensors", "nor has it pytorch_model.bin, and other formats are not read");
  return {};  // GCC does not trust a virtual function not to return.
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
