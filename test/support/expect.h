#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "graph/error.h"

namespace trestle::test {

/// Passes if `action` throws an E whose message holds every one of `parts`.
template <class E = InputError, class Action>
::testing::AssertionResult refuses(const Action& action, std::initializer_list<std::string> parts) {
  try {
    action();
  } catch (const E& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return ::testing::AssertionFailure() << "'" << part << "' is not in the message: " << message;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace trestle::test
