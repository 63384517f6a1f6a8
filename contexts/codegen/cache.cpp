// An entry is a line with the hash of its value, then the whole key, then the value.
#include "contexts/codegen/cache.h"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

namespace trestle::codegen {
namespace {

namespace fs = std::filesystem;

std::string hashOf(std::string_view text) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(text));
}

/// Empty if the user has no cache folder.
fs::path pathOf(const std::string& key) {
  for (const auto& [variable, folder] :
       {std::pair{"XDG_CACHE_HOME", "trestle"}, {"HOME", ".cache/trestle"}}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && fs::path(base).is_absolute()) return fs::path(base) / folder / hashOf(key);
  }
  return {};
}

std::string headOf(const std::string& key, std::string_view value) { return hashOf(value) + '\n' + key; }

}  // namespace

std::optional<std::string> loadCached(const std::string& key) {
  std::ostringstream contents;
  contents << std::ifstream(pathOf(key), std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  std::string value = entry.substr(std::min(entry.size(), headOf(key, "").size()));
  if (!entry.starts_with(headOf(key, value))) return std::nullopt;
  return value;
}

void storeCached(const std::string& key, const std::string& value) {
  const fs::path path = pathOf(key);
  if (path.empty()) return;
  const fs::path draft = fmt::format("{}.{:x}", path.string(), std::random_device()());
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::ofstream file(draft, std::ios::binary);
  file << headOf(key, value) << value;
  file.close();
  if (file) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

}  // namespace trestle::codegen
