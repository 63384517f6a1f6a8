#include "formats/npy.h"

#include "data/arrays.h"

namespace trestle {
namespace {

const bool registered = datasetTypes().add<ArrayFiles>(
    "npy", "Arrays in NumPy's .npy format, with the samples along the first axis.", readNpy, mapNpy);

}  // namespace
}  // namespace trestle
