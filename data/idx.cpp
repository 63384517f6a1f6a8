#include "formats/idx.h"

#include "data/arrays.h"

namespace trestle {
namespace {

SharedArray read(const std::filesystem::path& path, int64_t /*cacheBytes*/) {
  return share(path.string(), readIdx(path));
}

const bool registered = datasetTypes().add<ArrayFiles>(
    "idx", "Arrays in MNIST's idx format, plain or gzipped, with the samples along the first axis.", read);

}  // namespace
}  // namespace trestle
