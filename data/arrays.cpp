#include "data/arrays.h"

#include <algorithm>

namespace trestle {
namespace {

size_t countInputs(const std::vector<Field>& fields) {
  return std::ranges::count(fields, Field::Role::input, &Field::role);
}

/// Says what is wrong unless there is one array for each input, or for each label.
std::optional<std::string> miscount(size_t given, const std::vector<Field>& fields, bool labels) {
  std::vector<std::string> needed;
  for (const Field& field : fields) {
    if ((field.role != Field::Role::input) == labels) needed.push_back(toString(field));
  }
  if (given == needed.size()) return std::nullopt;
  return fmt::format("{} given, but the model needs {}: {}", given, needed.size(), join(needed, "; "));
}

class ArraysInMemory final : public Dataset {
 public:
  ArraysInMemory(std::vector<SharedArray> inputs, std::vector<SharedArray> labels)
      : inputs_(std::move(inputs)), labels_(std::move(labels)) {}

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    if (const auto problem = miscount(inputs_.size(), fields, false))
      throw InputError("input arrays: {}", *problem);
    std::vector<SharedArray> arrays = inputs_;
    if (countInputs(fields) < fields.size()) {
      if (const auto problem = miscount(labels_.size(), fields, true))
        throw InputError("label arrays: {}", *problem);
      arrays.insert(arrays.end(), labels_.begin(), labels_.end());
    }
    return fitArrays(arrays, fields, Batching::required);
  }

  std::string label() const override { return "the data set in memory"; }

 private:
  std::vector<SharedArray> inputs_;
  std::vector<SharedArray> labels_;
};

}  // namespace

Kind<ArrayFiles::Paths> ArrayFiles::paths() {
  return {"a path, or several with commas", [](const Setting& setting) -> std::optional<Paths> {
            const std::optional<std::filesystem::path> whole = kinds::inputPath().parse(setting);
            std::error_code ignored;
            if (whole && std::filesystem::exists(*whole, ignored)) return Paths{*whole};
            return kinds::listOf(kinds::inputPath()).parse(setting);
          }};
}

SharedArray ArrayFiles::openFile(const std::filesystem::path& path) const {
  const std::optional<MappedArray> mapped = map_(path);
  if (mapped && mapped->type.bytes() > cacheBytes())
    return {path.string(), mapped->type, mapped->values, true};
  return share(path.string(), read_(path));
}

std::unique_ptr<Samples> ArrayFiles::open(const std::vector<Field>& fields, uint64_t /*seed*/) const {
  std::vector<SharedArray> arrays;
  const auto load = [&](const Property<Paths>& files, bool labels) {
    if (const auto problem = miscount(files->size(), fields, labels)) throw files.error(*problem);
    try {
      for (const std::filesystem::path& file : *files) arrays.push_back(openFile(file));
    } catch (const InputError& problem) {
      throw files.error(problem.what());
    }
  };
  load(inputs_, false);
  if (countInputs(fields) < fields.size()) load(labels_, true);
  try {
    return fitArrays(arrays, fields, Batching::required);
  } catch (const InputError& problem) {
    throw error(problem.what());
  }
}

std::unique_ptr<Dataset> datasetSharing(std::vector<SharedArray> inputs, std::vector<SharedArray> labels) {
  return std::make_unique<ArraysInMemory>(std::move(inputs), std::move(labels));
}

std::unique_ptr<Dataset> createDataset(std::vector<Array> inputs, std::vector<Array> labels) {
  const auto shareAll = [](std::vector<Array>& arrays, const char* role) {
    std::vector<SharedArray> all;
    for (Array& array : arrays)
      all.push_back(share(fmt::format("{} array {}", role, all.size()), std::move(array)));
    return all;
  };
  return datasetSharing(shareAll(inputs, "input"), shareAll(labels, "label"));
}

std::unique_ptr<Samples> samplesFromArrays(std::vector<NamedArray> arrays, const std::vector<Field>& fields) {
  if (countInputs(fields) == fields.size()) {
    if (const auto problem = miscount(arrays.size(), fields, false)) throw InputError("inputs: {}", *problem);
  }
  std::vector<SharedArray> shared;
  shared.reserve(arrays.size());
  for (NamedArray& named : arrays) shared.push_back(share(std::move(named.name), std::move(named.array)));
  return fitArrays(shared, fields, Batching::optional);
}

}  // namespace trestle
