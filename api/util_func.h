// The one helper of nntrainer's util_func.h that its programs use to build settings.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <initializer_list>
#include <string>

namespace nntrainer {

/// "key=value".
template <class T>
std::string withKey(const std::string& key, const T& value) {
  return fmt::format("{}={}", key, value);
}

/// "key=a,b".
template <class T>
std::string withKey(const std::string& key, std::initializer_list<T> values) {
  return fmt::format("{}={}", key, fmt::join(values, ","));
}

}  // namespace nntrainer
