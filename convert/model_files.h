#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "graph/error.h"

namespace trestle {

// Of an imported model, and of each of its sizes.
constexpr int64_t mostBlocks = 4096;
constexpr int64_t largestSize = int64_t{1} << 24;

/// Whether it is safe as one part of a path or of an address.
inline bool isPlainName(std::string_view name) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
  return !name.empty() && name.size() <= 200 && name[0] != '.' &&
         name.find_first_not_of(allowed) == std::string_view::npos;
}

/// The files of a model, in a folder or on the hub. They are asked for one at a time, so that a model that
/// will be refused is refused before its weights are downloaded.
class ModelFiles {
 public:
  explicit ModelFiles(std::string name) : name(std::move(name)) {}
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;
  virtual ~ModelFiles() = default;

  /// `file` is a plain name.
  virtual std::optional<std::filesystem::path> find(const std::string& file) = 0;
  /// For a file that is needed and was not found. `remedy` holds if the model really lacks it.
  [[noreturn]] virtual void throwMissing(const std::string& file, const std::string& remedy) const {
    throw InputError("{} has no {}; {}", name, file, remedy);
  }

  const std::string name;
};

}  // namespace trestle
