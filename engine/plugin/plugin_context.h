#pragma once

#include "engine/context.h"
#include "engine/plugin/trestle_plugin.h"
#include "graph/error.h"

namespace trestle {

/// Opens one of a plugin's devices as a context. `table` has this release's size, and `rules` too.
std::unique_ptr<Context> openPluginContext(const TrestlePlugin& table, const std::vector<TrestleRule>& rules,
                                           int number);

/// Offers plugins a table through TrestleHost::service. Returns true, for initialising a constant.
bool addPluginService(const std::string& name, const void* table);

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
