// The entry point of a plugin that adds layers, optimizers or ops. It links to the Trestle library.
//
//   TRESTLE_PLUGIN_TYPES() { trestle::layerTypes().add<Snake>("snake", "x + sin(a x)^2 / a."); }
#pragma once

#include "engine/plugin/trestle_plugin.hpp"
#include "graph/version.h"

#define TRESTLE_PLUGIN_TYPES()                                                           \
  namespace {                                                                            \
  struct TrestleTypes {                                                                  \
    static void add();                                                                   \
  };                                                                                     \
  }                                                                                      \
  const TrestlePlugin* trestle_plugin() {                                                \
    static const TrestlePlugin table = trestle::plugin::typesTable<TrestleTypes::add>(); \
    return &table;                                                                       \
  }                                                                                      \
  void TrestleTypes::add()

namespace trestle::plugin {

template <void (*add)()>
TrestlePlugin typesTable() {
  TrestlePlugin made = emptyTable();
  made.release_name = TRESTLE_VERSION;
  made.add_types = [](TrestleError* error) { return guarded(error, add); };
  return made;
}

}  // namespace trestle::plugin
