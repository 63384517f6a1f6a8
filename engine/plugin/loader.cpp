#include "engine/plugin/loader.h"

#include <cstdlib>
#include <sstream>

#include "engine/engine.h"
#include "engine/library.h"
#include "engine/plugin/plugin_context.h"
#include "engine/system.h"
#include "graph/version.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

TrestlePlugin readTable(const fs::path& path) {
  const auto entry = Library(path).find<decltype(trestle_plugin)>("trestle_plugin");
  if (entry == nullptr) throw Error("it has no entry point trestle_plugin");
  const TrestlePlugin* given = entry();
  if (given == nullptr || given->size < offsetof(TrestlePlugin, engine))
    throw Error("trestle_plugin returned no table");
  if (given->major != TRESTLE_ABI_MAJOR) {
    throw Error("it was built for plugin ABI {}, and this is ABI {}; rebuild it with this release's headers",
                given->major, TRESTLE_ABI_MAJOR);
  }
  return resized<TrestlePlugin>(given, given->size);
}

Engine::Provider providerOf(const TrestlePlugin& table) {
  const std::string_view name = table.engine;
  if (name.empty() ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != std::string_view::npos) {
    throw Error("its engine's name, '{}', must be lower-case letters, digits, _ and -", name);
  }
  for (const auto& [member, present] : {std::pair("open", table.open != nullptr),
                                        {"allocate", table.allocate != nullptr},
                                        {"release", table.release != nullptr},
                                        {"upload", table.upload != nullptr},
                                        {"download", table.download != nullptr},
                                        {"rule_size", table.rule_size > 0}}) {
    if (!present) throw Error("its table has no '{}'", member);
  }
  const std::vector<TrestleRule> rules = readRules(table.rules, table.rule_count, table.rule_size);
  constexpr int betweenCpuAndCuda = 50;
  return {.create = [=] { return openPluginContext(table, rules, 0); },
          .rank = betweenCpuAndCuda,
          .gpu = true,
          .createOther = [=](int number) { return openPluginContext(table, rules, number); }};
}

void addLibrariesIn(std::vector<fs::path>& found, const fs::path& folder) {
  const auto first = std::ssize(found);
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    if (entry.path().extension() == os::libraryExtension()) found.push_back(entry.path());
  }
  std::sort(found.begin() + first, found.end());
}

}  // namespace

void loadPlugin(Engine& engine, const fs::path& library) {
  const TrestlePlugin table = readTable(library);
  if (table.engine == nullptr && table.add_types == nullptr)
    throw Error("its table has neither an engine nor types");
  if (table.add_types != nullptr &&
      (table.release_name == nullptr || std::string_view(table.release_name) != TRESTLE_VERSION)) {
    throw Error("its types were built for Trestle {}, and this is {}; rebuild it",
                table.release_name != nullptr ? table.release_name : "of no version", TRESTLE_VERSION);
  }
  const Engine::Provider provider = table.engine != nullptr ? providerOf(table) : Engine::Provider{};
  if (table.add_types != nullptr) callPlugin(table.add_types);
  if (table.engine != nullptr) engine.registerContext(table.engine, provider);
}

std::vector<fs::path> findPlugins() {
  std::vector<fs::path> found;
  const char* variable = std::getenv("TRESTLE_PLUGIN_PATH");
  std::istringstream entries(variable != nullptr ? variable : "");
  for (std::string entry; std::getline(entries, entry, os::pathListSeparator());) {
    std::error_code ignored;
    if (entry.empty()) continue;
    if (fs::path(entry).is_relative()) {
      // Otherwise changing into a downloaded folder would be enough to run its code.
      warn(fmt::format("TRESTLE_PLUGIN_PATH: '{}' is ignored, because it is not an absolute path", entry));
    } else if (fs::is_directory(entry, ignored)) {
      addLibrariesIn(found, entry);
    } else {
      found.emplace_back(entry);
    }
  }
  addLibrariesIn(found, Library::ownFolder() / "trestle-plugins");
  return found;
}

}  // namespace trestle
