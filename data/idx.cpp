#include "formats/idx.h"

#include "data/arrays.h"

namespace trestle {
namespace {

const bool registered = datasetTypes().add<ArrayFiles>(
    "idx", "Arrays in MNIST's idx format, plain or gzipped, with the samples along the first axis.", readIdx,
    mapIdx);

}  // namespace
}  // namespace trestle
