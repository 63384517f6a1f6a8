// Loading shared libraries.
#pragma once

#include <filesystem>
#include <string>

namespace trestle {

/// A loaded library. It stays loaded until the process ends, as the objects that it made may.
class Library {
 public:
  /// A bare file name is searched for as the system does. Throws Error with the system's reason.
  explicit Library(const std::filesystem::path& path);

  /// Null if the library has no such function.
  template <class Function>
  Function* find(const std::string& name) const {
    return reinterpret_cast<Function*>(address(name));
  }

  /// The folder that Trestle's own library is in.
  static std::filesystem::path ownFolder();

 private:
  void* address(const std::string& name) const;

  void* handle_;
};

}  // namespace trestle
