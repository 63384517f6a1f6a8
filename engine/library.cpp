#include "engine/library.h"

#include "engine/layout.h"
#include "engine/system.h"

namespace trestle {
namespace {

constexpr bool isStatic = TRESTLE_IS_STATIC;

std::filesystem::path locateSelf() {
  std::error_code ignored;
  if (isStatic) {
    // Part of a program now: in the build folder, installed with the library, or someone else's.
    const std::filesystem::path own = os::programFile().parent_path();
    for (const std::filesystem::path& candidate : {own, own.parent_path() / TRESTLE_LIBDIR}) {
      if (exists(candidate / "libtrestle.a", ignored)) return candidate;
    }
    return std::filesystem::path(TRESTLE_PREFIX) / TRESTLE_LIBDIR;
  }
  return std::filesystem::absolute(os::ownFile(), ignored).parent_path();
}

/// Found on loading: the name may be relative to a current folder that changes later.
const std::filesystem::path folder = locateSelf();

}  // namespace

Library::Library(const std::filesystem::path& path) : handle_(os::openLibrary(path)) {}

void* Library::address(const std::string& name) const { return os::findSymbol(handle_, name); }

std::filesystem::path Library::ownFolder() { return folder; }

}  // namespace trestle
