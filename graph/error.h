// Every failure leaves the library as one of these exceptions: it never aborts or exits.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace trestle {

/// Something went wrong that the caller's input does not explain: a device, a disk, a diverged run.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// A bad argument, setting or file. The message names the value and, where there is one, a remedy.
class InputError : public Error {
 public:
  using Error::Error;
};

/// "a, b, c".
std::string join(const std::vector<std::string>& words, std::string_view separator = ", ");

/// Ends a message about an unknown name: "did you mean 'unit'?" if one is near, else the valid names.
std::string suggest(std::string_view unknown, const std::vector<std::string>& valid);

/// Tells the user something that does not stop the run. Goes to standard error unless redirected.
void warn(const std::string& message);
void setWarningHandler(void (*handler)(const std::string& message));

}  // namespace trestle
