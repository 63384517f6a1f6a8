// OpenCL 1.2, with owners for its handles and exceptions for its errors.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>

namespace trestle::opencl {

template <class Handle, cl_int (*release)(Handle)>
struct Release {
  void operator()(Handle handle) const { release(handle); }
};
template <class Handle, cl_int (*release)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Handle, release>>;
using Buffer = Owned<cl_mem, clReleaseMemObject>;

/// Throws, with the status's name, unless it is CL_SUCCESS.
void check(cl_int status, std::string_view action, const std::string& log = "");

/// Calls one of the functions whose last parameter receives the status.
template <class Function, class... Args>
auto create(std::string_view what, Function* function, Args... args) {
  cl_int status = CL_SUCCESS;
  const auto handle = function(args..., &status);
  if (status != CL_SUCCESS) check(status, "creating " + std::string(what));
  return handle;
}

/// Asks one of the clGet...Info functions for a number.
template <class T, class Function, class... Args>
T number(Function* function, Args... args) {
  T value{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some are handles.
  check(function(args..., sizeof(T), static_cast<void*>(&value), nullptr), "a query");
  return value;
}

template <class Function, class... Args>
std::string text(Function* function, Args... args) {
  size_t size = 0;
  check(function(args..., 0, nullptr, &size), "a query");
  std::string value(size, '\0');
  check(function(args..., size, value.data(), nullptr), "a query");
  return value.substr(0, value.find('\0'));
}

}  // namespace trestle::opencl
