#include "model/saver.h"

#include "engine/ranks.h"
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

void checkBinSuffices(Model& model) {
  if (model.saveSteps.has())
    throw model.saveSteps.error("a .bin file cannot hold a place within an epoch; save to .safetensors");
  if (!scheduleVariables(model).empty())
    warn(model.savePath
             .error("a .bin file cannot hold the schedule's state, so a resumed run would go back to the "
                    "first rate")
             .what());
}

}  // namespace

Saver::Saver(Model& model, std::vector<fs::path>& ownFiles) : model_(model), ownFiles_(ownFiles) {
  for (const Property<fs::path>* key : {&model.savePath, &model.saveBestPath}) {
    if (!key->has()) continue;
    const std::string ending = endingOf(**key);
    if (ending != ".safetensors" && ending != ".bin")
      throw key->error("the name must end in .safetensors or .bin");
    Ranks::world().onFirst("the check of a save path", [&] { checkWritable(**key); });
    if (key == &model.savePath && ending == ".bin") checkBinSuffices(model);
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
  Ranks::world().onFirst("a save", [&] {
    std::error_code ignored;
    if (std::ranges::any_of(ownFiles_,
                            [&](const fs::path& own) { return fs::equivalent(own, *key, ignored); }))
      return;
    // A run that was killed between its two saves finds its best result again, and the file already there.
    if (&key != &model_.saveBestPath || !*model_.continueTrain || !holdsBest(*key, model_.runner().best))
      setAside(*key);
    ownFiles_.push_back(*key);
  });
  model_.save(*key);
  if (&key != &model_.savePath) return;
  const Runner& runner = model_.runner();
  saved_ = runner.position > 0 ? fmt::format("{} samples of epoch {}", runner.position, runner.epoch + 1)
                               : fmt::format("epoch {}", runner.epoch);
}

std::string Saver::whatRemains() const {
  return saved_.empty() ? "" : fmt::format(". {} still holds {}", model_.savePath->string(), saved_);
}

}  // namespace trestle
