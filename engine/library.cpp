#include "engine/library.h"

#include <dlfcn.h>

#include "engine/layout.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr bool isStatic = TRESTLE_IS_STATIC;

std::filesystem::path locateSelf() {
  std::error_code ignored;
  if (isStatic) {
    // Part of a program now: in the build folder, installed with the library, or someone else's.
    const std::filesystem::path own = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
    for (const std::filesystem::path& candidate : {own, own.parent_path() / TRESTLE_LIBDIR}) {
      if (exists(candidate / "libtrestle.a", ignored)) return candidate;
    }
    return std::filesystem::path(TRESTLE_PREFIX) / TRESTLE_LIBDIR;
  }
  Dl_info info{};
  if (dladdr(reinterpret_cast<const void*>(&locateSelf), &info) == 0) return {};
  return std::filesystem::absolute(info.dli_fname, ignored).parent_path();
}

/// Found on loading: the name may be relative to a current folder that changes later.
const std::filesystem::path folder = locateSelf();

}  // namespace

Library::Library(const std::filesystem::path& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw Error("{}", dlerror());
}

void* Library::address(const std::string& name) const { return dlsym(handle_, name.c_str()); }

std::filesystem::path Library::ownFolder() { return folder; }

}  // namespace trestle
