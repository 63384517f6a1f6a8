#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "graph/error.h"

namespace trestle::test {

/// A new empty folder, removed with its contents at the end of the scope.
class TempDir {
 public:
  TempDir() {
    std::string pattern = (std::filesystem::temp_directory_path() / "trestle-test-XXXXXX").string();
    if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot create {}", pattern);
    path_ = std::filesystem::canonical(pattern);
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  /// Writes the bytes as they are, creating any folders in `name`.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view text) const {
    std::filesystem::path file = path_ / name;
    std::filesystem::create_directories(file.parent_path());
    if (!(std::ofstream(file, std::ios::binary) << text << std::flush))
      throw Error("cannot write {}", file.string());
    return file;
  }

 private:
  std::filesystem::path path_;
};

inline std::filesystem::path sourceDir() {
  const char* given = std::getenv("TRESTLE_SOURCE");
  return given != nullptr ? given : TRESTLE_SOURCE_DIR;
}

/// Reference files kept outside the project. A test that needs them skips when they are not there.
inline std::filesystem::path sharedDir() {
  const char* given = std::getenv("TRESTLE_SHARED");
  return given != nullptr ? given : sourceDir() / ".." / "shared";
}

}  // namespace trestle::test
