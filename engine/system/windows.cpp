// Windows, as far as the core needs it.
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

#include <cstdlib>
#include <system_error>

#include "engine/system.h"
#include "graph/error.h"

namespace trestle::os {
namespace {

namespace fs = std::filesystem;

fs::path fileOf(HMODULE module) {
  constexpr DWORD longestPath = 32768;
  std::wstring name(longestPath, L'\0');
  name.resize(GetModuleFileNameW(module, name.data(), longestPath));
  return name;
}

}  // namespace

void* allocate(int64_t bytes, int64_t alignment) { return _aligned_malloc(bytes, alignment); }
void release(void* memory) noexcept { _aligned_free(memory); }
// They need a privilege that few users have.
void preferLargePages(void* /*memory*/, int64_t /*bytes*/) {}

int64_t totalMemoryBytes() {
  MEMORYSTATUSEX status{.dwLength = sizeof status};
  // Despite its name, this counts physical memory too.
  return GlobalMemoryStatusEx(&status) != 0 ? static_cast<int64_t>(status.ullTotalPageFile) : INT64_MAX;
}

int64_t processId() { return GetCurrentProcessId(); }

void atExit(void (*call)(int status)) {
  static const auto handler = call;
  std::atexit([] { handler(0); });
}

std::string_view libraryExtension() { return ".dll"; }
char pathListSeparator() { return ';'; }

void* openLibrary(const fs::path& path) {
  // Not from the current folder, which the default search includes.
  const DWORD beside = path.is_absolute() ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0;
  HMODULE library = LoadLibraryExW(fs::path(path).make_preferred().c_str(), nullptr,
                                   LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside);
  if (library != nullptr) return library;
  const std::string reason = std::system_category().message(static_cast<int>(GetLastError()));
  throw Error("{}: {}", path.string(), reason);
}

void* findSymbol(void* library, const std::string& name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name.c_str()));
}

fs::path programFile() { return fileOf(nullptr); }

fs::path ownFile() {
  HMODULE module = nullptr;
  const DWORD how = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
  return GetModuleHandleExW(how, reinterpret_cast<LPCWSTR>(&fileOf), &module) != 0 ? fileOf(module)
                                                                                   : fs::path();
}

}  // namespace trestle::os
