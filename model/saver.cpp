#include "model/saver.h"

#include "formats/file.h"
#include "model/checkpoint.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// Moves another run's file out of the way: model.bin becomes model.1.bin, or the first such name that is
/// free.
void setAside(const fs::path& path) {
  if (!fs::is_regular_file(path)) return;
  const fs::path file = fs::is_symlink(path) ? fs::canonical(path) : path;
  for (int number = 1;; ++number) {
    const fs::path aside =
        fs::path(file).replace_extension(fmt::format(".{}{}", number, file.extension().string()));
    if (fs::exists(aside)) continue;
    fs::rename(file, aside);
    warn(fmt::format("{} was already there, and is now {}", path.string(), aside.string()));
    return;
  }
}

}  // namespace

Saver::Saver(Model& model, std::vector<fs::path>& ownFiles) : model_(model), ownFiles_(ownFiles) {
  for (const Property<fs::path>* key : {&model.savePath, &model.saveBestPath}) {
    if (!key->has()) continue;
    const std::string ending = toLower((*key)->extension().string());
    if (ending != ".safetensors" && ending != ".bin")
      throw key->error("the name must end in .safetensors or .bin");
    checkWritable(**key);
  }
  if (!model.saveBestPath.has()) return;
  if (model.savePath.has() && fs::absolute(*model.savePath).lexically_normal() ==
                                  fs::absolute(*model.saveBestPath).lexically_normal()) {
    throw model.saveBestPath.error("save_path would replace it after every epoch; choose another name");
  }
  if (holdsBest(*model.saveBestPath, model.runner().best)) ownFiles.push_back(*model.saveBestPath);
}

void Saver::save(const Property<fs::path>& key) {
  if (!key.has()) return;
  std::error_code ignored;
  if (std::ranges::none_of(ownFiles_,
                           [&](const fs::path& own) { return fs::equivalent(own, *key, ignored); })) {
    setAside(*key);
    ownFiles_.push_back(*key);
  }
  model_.save(*key);
  if (&key == &model_.savePath) savedEpoch_ = model_.runner().epoch;
}

std::string Saver::whatRemains() const {
  return savedEpoch_ > 0 ? fmt::format(". {} still holds epoch {}", model_.savePath->string(), savedEpoch_)
                         : "";
}

}  // namespace trestle
