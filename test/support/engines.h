#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>
#include <vector>

#include "engine/context.h"
#include "engine/engine.h"

namespace trestle::test {

inline std::vector<std::string> engineNames() {
  std::vector<std::string> names;
  for (const Engine::Status& status : Engine::Global().list()) names.push_back(status.name);
  return names;
}

/// Why the engine cannot be used here; empty if it can.
inline std::string whyUnavailable(const std::string& engine) {
  for (const Engine::Status& status : Engine::Global().list()) {
    if (status.name == engine) return status.available ? "" : engine + " is not available: " + status.detail;
  }
  return engine + " is not registered";
}

/// Whether to run only a sample on this available engine, since every kernel takes it long to compile.
inline bool isSampled(const std::string& engine) {
  const char* full = std::getenv("TRESTLE_FULL");
  return (full == nullptr || std::string(full) != "1") && engine.starts_with("opencl") &&
         !Engine::Global().getRegisteredContext(engine).isGpu();
}

inline std::string testName(std::string name) {
  std::ranges::replace_if(name, [](char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

/// A fixture that runs each test on every registered engine, and skips on those that are not available.
class OnEveryEngine : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string reason = whyUnavailable(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  }
  static const std::string& engine() { return GetParam(); }
};

// NOLINTBEGIN(bugprone-macro-parentheses): Suite names a class.
#define TRESTLE_ON_EVERY_ENGINE(Suite)                                    \
  class Suite : public OnEveryEngine {};                                  \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(engineNames()), \
                           [](const auto& info) { return testName(info.param); })

// NOLINTEND(bugprone-macro-parentheses)

}  // namespace trestle::test
