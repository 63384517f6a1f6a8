#include "formats/npy.h"

#include "data/arrays.h"

namespace trestle {
namespace {

SharedArray read(const std::filesystem::path& path, int64_t cacheBytes) {
  const std::optional<MappedArray> mapped = mapNpy(path);
  if (mapped && mapped->type.bytes() > cacheBytes) return {path.string(), mapped->type, mapped->values, true};
  return share(path.string(), readNpy(path));
}

const bool registered = datasetTypes().add<ArrayFiles>(
    "npy", "Arrays in NumPy's .npy format, with the samples along the first axis.", read);

}  // namespace
}  // namespace trestle
