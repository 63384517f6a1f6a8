// Registers the engine in every build. The rest of this folder is a module of its own, loaded on first use,
// so that a program starts, and runs on other engines, without CUDA's libraries.
#include "contexts/config.h"
#include "engine/context.h"
#include "engine/engine.h"
#include "engine/library.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr bool isBuilt = TRESTLE_CUDA;

/// Asks the driver, which is small, before the large libraries are loaded.
void checkForDevice() {
  int (*initialise)(unsigned) = nullptr;
  try {
    initialise = Library("libcuda.so.1").find<int(unsigned)>("cuInit");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): reported below.
  }
  if (initialise == nullptr) throw Error("no NVIDIA driver is installed");
  constexpr int noDevice = 100;
  const int status = initialise(0);
  if (status == noDevice) throw Error("the NVIDIA driver finds no GPU");
  if (status != 0) throw Error("the NVIDIA driver does not start (CUDA error {})", status);
}

Library loadModule() {
  try {
    return Library(Library::ownFolder() / "libtrestle_cuda.so");
  } catch (const Error& error) {
    throw Error("a library is missing: {}", error.what());
  }
}

std::unique_ptr<Context> createContext(int number) {
  if (!isBuilt) throw Error("built without CUDA; configure with -Denable-cuda=true");
  checkForDevice();
  auto* const create = loadModule().find<Context*(int)>("trestleCreateCudaContext");
  if (create == nullptr) throw Error("libtrestle_cuda.so is not from this build");
  return std::unique_ptr<Context>(create(number));
}

const bool registered =
    Engine::Global().registerContext("cuda", {[] { return createContext(0); }, 100, true, createContext});

}  // namespace
}  // namespace trestle
