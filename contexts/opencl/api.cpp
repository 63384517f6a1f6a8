#include "api.h"

#include <stdexcept>

namespace trestle::opencl {
namespace {

/// OpenCL has no function for this. These are the statuses that the calls made here can return.
std::string nameOf(cl_int status) {
  // clang-format off
#define X(name) case CL_##name: return "CL_" #name;
  switch (status) {
    X(DEVICE_NOT_AVAILABLE) X(COMPILER_NOT_AVAILABLE) X(MEM_OBJECT_ALLOCATION_FAILURE) X(OUT_OF_RESOURCES)
    X(OUT_OF_HOST_MEMORY) X(BUILD_PROGRAM_FAILURE) X(MISALIGNED_SUB_BUFFER_OFFSET)
    X(EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) X(INVALID_VALUE) X(INVALID_PLATFORM) X(INVALID_DEVICE)
    X(INVALID_CONTEXT) X(INVALID_COMMAND_QUEUE) X(INVALID_MEM_OBJECT) X(INVALID_BINARY) X(INVALID_BUILD_OPTIONS)
    X(INVALID_PROGRAM) X(INVALID_PROGRAM_EXECUTABLE) X(INVALID_KERNEL_NAME) X(INVALID_KERNEL_DEFINITION)
    X(INVALID_KERNEL) X(INVALID_ARG_INDEX) X(INVALID_ARG_VALUE) X(INVALID_ARG_SIZE) X(INVALID_KERNEL_ARGS)
    X(INVALID_WORK_GROUP_SIZE) X(INVALID_WORK_ITEM_SIZE) X(INVALID_EVENT) X(INVALID_OPERATION)
    X(INVALID_BUFFER_SIZE) X(INVALID_GLOBAL_WORK_SIZE)
    default: return "status " + std::to_string(status);
  }
#undef X
  // clang-format on
}

}  // namespace

void check(cl_int status, std::string_view action, const std::string& log) {
  if (status == CL_SUCCESS) return;
  throw std::runtime_error("OpenCL: " + std::string(action) + " failed with " + nameOf(status) +
                           (log.empty() ? "" : ":\n" + log));
}

}  // namespace trestle::opencl
