#pragma once

#include "engine/context.h"
#include "engine/plugin/trestle_plugin.h"
#include "graph/error.h"

namespace trestle {

/// A struct of another age at this release's size: what it lacks is null, and what it has in excess is
/// dropped.
template <class T>
T resized(const void* from, size_t size) {
  T result{};
  std::memcpy(&result, from, std::min(size, sizeof result));
  return result;
}

/// A plugin's array of rules, each `size` bytes long. Throws Error if one is incomplete.
std::vector<TrestleRule> readRules(const TrestleRule* first, size_t count, size_t size);

/// Opens one of a plugin's devices as a context. `table` has this release's size, and `rules` too.
std::unique_ptr<Context> openPluginContext(const TrestlePlugin& table, const std::vector<TrestleRule>& rules,
                                           int number);

/// Offers plugins a table through TrestleHost::service. Returns true, for initialising a constant.
bool addPluginService(const std::string& name, const void* (*table)());

/// Calls a plugin's function, whose last parameter is the error, and throws if it fails.
template <class Function, class... Args>
void callPlugin(Function* function, Args... args) {
  TrestleError error;
  error.message[0] = '\0';
  if (function(args..., &error) == TRESTLE_OK) return;
  error.message[sizeof error.message - 1] = '\0';
  throw Error("{}", error.message[0] != '\0' ? error.message : "the plugin gave no reason");
}

}  // namespace trestle
