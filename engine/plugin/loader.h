// Finding plugins and checking their tables.
#pragma once

#include <filesystem>
#include <vector>

namespace trestle {

class Engine;

/// Adds the library's engine and types. Throws Error with the reason if it cannot.
void loadPlugin(Engine& engine, const std::filesystem::path& library);

/// The libraries in TRESTLE_PLUGIN_PATH, then those in the installed plugin folder.
std::vector<std::filesystem::path> findPlugins();

}  // namespace trestle
