#include "device.h"

#include <CL/cl_ext.h>

#include <algorithm>
#include <cstdlib>

#include "generated.h"

namespace trestle::opencl {
namespace {

bool isA(cl_device_type type, cl_device_id device) {
  return (number<cl_device_type>(clGetDeviceInfo, device, CL_DEVICE_TYPE) & type) != 0;
}

/// In a stable order: GPUs with memory of their own, other GPUs, accelerators, and CPUs.
std::vector<cl_device_id> allDevices() {
  cl_uint count = 0;
  const cl_int status = clGetPlatformIDs(0, nullptr, &count);
  if (status != CL_PLATFORM_NOT_FOUND_KHR) check(status, "listing the platforms");
  if (count == 0)
    throw std::runtime_error("no OpenCL platform is installed; add the GPU's driver, or PoCL for the CPU");
  std::vector<cl_platform_id> platforms(count);
  check(clGetPlatformIDs(count, platforms.data(), nullptr), "listing the platforms");

  std::vector<cl_device_id> devices;
  for (cl_platform_id platform : platforms) {
    // A driver whose hardware is absent must not hide the others.
    if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS || count == 0)
      continue;
    devices.resize(devices.size() + count);
    check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, &devices[devices.size() - count], nullptr),
          "listing the devices");
  }
  if (devices.empty()) throw std::runtime_error("no OpenCL platform has a device");
  std::ranges::stable_sort(devices, {}, [](cl_device_id device) -> cl_uint {
    if (isA(CL_DEVICE_TYPE_GPU, device))
      return number<cl_bool>(clGetDeviceInfo, device, CL_DEVICE_HOST_UNIFIED_MEMORY);
    return isA(CL_DEVICE_TYPE_CPU, device) ? 3 : 2;
  });
  return devices;
}

bool wantsCpuKernels(cl_device_id device) {
  const char* variable = std::getenv("TRESTLE_OPENCL_KERNELS");
  const std::string choice = variable != nullptr ? variable : "";
  if (choice.empty()) return isA(CL_DEVICE_TYPE_CPU, device);
  if (choice != "cpu" && choice != "gpu")
    throw std::runtime_error("TRESTLE_OPENCL_KERNELS is '" + choice + "'; it must be cpu or gpu");
  return choice == "cpu";
}

/// OpenCL 1.2 has no shuffles, no atomics on floats, and no order between the writes of different groups.
TrestleTarget targetOf(const Device& device) {
  // Larger groups may be refused for a kernel that needs many registers.
  const size_t threads = std::min<size_t>(device.property<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE), 256);
  // An address is a buffer and an offset.
  const size_t arguments = device.property<size_t>(CL_DEVICE_MAX_PARAMETER_SIZE) / (2 * sizeof(cl_ulong));
  return {.size = sizeof(TrestleTarget),
          .processors = static_cast<int32_t>(device.property<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS)),
          .threads = wantsCpuKernels(device.id) ? 1 : static_cast<int32_t>(threads),
          .warp = 1,
          .coherent = 0,
          .arguments = static_cast<int64_t>(std::min<size_t>(arguments, 64)),
          .shared_bytes = static_cast<int64_t>(device.property<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE))};
}

}  // namespace

Device::Device(const TrestleHost& host, int number)
    : codegen(static_cast<const TrestleCodegen*>(host.service("codegen"))) {
  if (codegen == nullptr) throw std::runtime_error("this release of Trestle has no kernel generator");
  const std::vector<cl_device_id> devices = allDevices();
  id = devices.at(number);
  context.reset(create("a context", clCreateContext, nullptr, 1, &id, nullptr, nullptr));
  target = targetOf(*this);

  const std::string platform =
      text(clGetPlatformInfo, property<cl_platform_id>(CL_DEVICE_PLATFORM), CL_PLATFORM_NAME);
  // PoCL keeps a cache of its own, and would compile every kernel a second time to make a binary.
  cachesBinaries = target.threads > 1 || platform != "Portable Computing Language";
  detail = text(clGetDeviceInfo, id, CL_DEVICE_NAME) + ", " + platform;
  count = std::ssize(devices);
  flags = isA(CL_DEVICE_TYPE_GPU, id) ? TRESTLE_DEVICE_GPU : 0;
  // The 16-bit floats are only stored, which needs no extension.
  lacks = property<cl_device_fp_config>(CL_DEVICE_DOUBLE_FP_CONFIG) == 0 ? 1U << TRESTLE_F64 : 0;
  for (const auto& [op, ruleFlags] : std::span(codegen->ops, codegen->op_count))
    rules.push_back(plugin::rule<Generated, Stream>(op, ruleFlags));
}

void* Device::allocate(int64_t bytes) noexcept {
  return clCreateBuffer(context.get(), CL_MEM_READ_WRITE, std::max<int64_t>(bytes, 1), nullptr, nullptr);
}

void Device::release(void* buffer) noexcept { clReleaseMemObject(static_cast<cl_mem>(buffer)); }

std::unique_ptr<plugin::Stream> Device::createStream(const TrestleOptions& options) {
  return std::make_unique<Stream>(*this, options);
}

}  // namespace trestle::opencl
