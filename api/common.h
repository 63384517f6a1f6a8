// What nntrainer's four C++ headers share. Their classes are Trestle's own, under nntrainer's names.
#pragma once

#if __cplusplus < 202002L
#error "Trestle's headers need C++20: compile with -std=c++20"
#endif

#include <string>

#include "api/nntrainer-api-common.h"
#include "model/compatibility.h"

/// Defines `name(properties)`.
#define TRESTLE_SHORTHAND(name, made) \
  inline auto name(const std::vector<std::string>& properties = {}) { return made; }

namespace ml::train {

using trestle::ExecutionMode;
using trestle::ExportMethods;

/// Trestle's version.
std::string getVersion();

}  // namespace ml::train
