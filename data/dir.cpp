// A folder of images for each class.
#include "data/classes.h"
#include "data/dataset.h"
#include "data/images.h"
#include "formats/image.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

/// What file managers, archivers and notebooks leave behind.
bool isLitter(const fs::path& path) {
  const std::string name = toLower(path.filename().string());
  return name.starts_with('.') || name == "__macosx" || name == "thumbs.db" || name == "desktop.ini";
}

/// In sorted order, those in folders within included. Other files are added to `skipped`.
Strings imagesIn(const fs::path& folder, Strings& skipped) {
  Strings images;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
    if (isLitter(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry->is_symlink() || !entry->is_directory()) {
      (hasImageEnding(entry->path()) && entry->is_regular_file() ? images : skipped).push_back(entry->path());
    }
  }
  std::ranges::sort(images);
  return images;
}

void warnOfSkipped(const char* reason, const Strings& paths) {
  if (paths.empty()) return;
  warn(fmt::format("skipped, as {}: {}{}", reason, std::ranges::min(paths),
                   paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : ""));
}

}  // namespace

std::map<std::string, Strings> listImageClasses(const fs::path& root) {
  std::map<std::string, Strings> classes;
  Strings skipped;
  Strings empty;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    if (isLitter(entry.path())) continue;
    Strings images = entry.is_directory() ? imagesIn(entry.path(), skipped) : Strings{};
    const std::string name = entry.path().filename().string();
    if (images.empty()) {
      (entry.is_directory() ? empty : skipped).push_back(entry.path());
    } else if (toLower(name).starts_with("train") && std::ranges::none_of(images, [&](const fs::path& image) {
                 return image.parent_path() == entry.path();
               })) {
      throw InputError(
          "'{}' holds folders, and looks like the training set rather than a class; give its path", name);
    } else {
      std::ranges::move(images, std::back_inserter(classes[composeName(name)]));
    }
  }
  if (classes.empty()) throw InputError("it must hold a folder of PNG, JPEG or BMP images for each class");
  warnOfSkipped("not a PNG, JPEG or BMP image in a class's folder", skipped);
  warnOfSkipped("a folder with no images is not a class", empty);
  return classes;
}

namespace {

class ImageFolders final : public Dataset {
 public:
  bool hasNames() const override { return true; }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    if (path_.has() && dirPath_.has()) throw dirPath_.error("give this or path, not both");
    const Property<fs::path>& key = dirPath_.has() ? dirPath_ : path_;
    const fs::path& root = *key;
    try {
      return openFolder(root, fields);
    } catch (const InputError& problem) {
      throw key.error(problem.what());
    } catch (const fs::filesystem_error& problem) {
      throw key.error(fmt::format("cannot read the folder '{}': {}",
                                  (problem.path1().empty() ? root : problem.path1()).string(),
                                  problem.code().message()));
    }
  }

 private:
  std::unique_ptr<Samples> openFolder(const fs::path& root, const std::vector<Field>& fields) const {
    checkImageFields(fields);
    const std::map<std::string, Strings> classes = listImageClasses(root);
    Strings found;
    for (const auto& entry : classes) found.push_back(entry.first);
    const bool labelled = fields.size() > 1;
    const Numbering numbering = labelled ? numberClasses(found, fields[1]) : Numbering{};
    Strings files;
    std::vector<int32_t> numbers;
    for (size_t i = 0; const auto& [name, images] : classes) {
      files.insert(files.end(), images.begin(), images.end());
      if (labelled) numbers.resize(files.size(), numbering.numbers[i++]);
    }
    std::unique_ptr<Samples> samples =
        samplesFromImages(std::move(files), fields, cacheBytes(), std::move(numbers));
    if (labelled) samples->names[1].classes = numbering.classes;
    return samples;
  }

  Property<fs::path> path_{this, "path", unset, "The folder that holds the classes' folders.",
                           kinds::inputPath()};
  Property<fs::path> dirPath_{this, "dir_path", unset, "nntrainer's name for path.", kinds::inputPath()};
};

const bool registered = datasetTypes().add<ImageFolders>(
    "dir",
    "A folder of PNG, JPEG or BMP images for each class. They are resized to the input and scaled to 0..1.");

}  // namespace
}  // namespace trestle
