#include "engine/library.h"

#include <dlfcn.h>

#include "graph/error.h"

namespace trestle {
namespace {

std::filesystem::path locateSelf() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<const void*>(&locateSelf), &info) == 0) return {};
  std::error_code ignored;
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
