#include "program.h"

#include <sstream>

namespace trestle::opencl {
namespace {

constexpr const char* prelude = R"opencl(
typedef float f32; typedef long i64; typedef ulong u64; typedef int i32; typedef uint u32;
typedef char i8; typedef uchar u8; typedef ushort f16; typedef ushort bf16;
#ifdef HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#else
typedef ulong f64;  // Named by the common text, and never used.
#endif
#ifdef __clang__
#pragma clang fp contract(fast)  // Products and their sums are separate statements.
#endif
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void FUNCTION
#define ENTER()
#define THREAD (THREADS == 1 ? 0 : (u32)get_local_id(0))
#define BLOCK ((u32)get_group_id(0))
#define GLOBAL __global
#define SHARED __local
#define ALIGNED(n) __attribute__((aligned(n)))
#define BARRIER() if (THREADS > 1) barrier(CLK_LOCAL_MEM_FENCE)
#define FRESH(p) (*(p))
#define BITS_f32(u) as_float((u32)(u))
#define BITS_f64(u) as_double((u64)(u))
#define widen_bf16(x) as_float((u32)(x) << 16)
#define round_bf16(x) widen_bf16(narrow_bf16(x))
#define round_f16(x) widen_f16(narrow_f16(x))
#define truncated(x) ((x) != (x) ? 0 : (x) >= 0x1p63f ? LONG_MAX : (x) <= -0x1p63f ? LONG_MIN : (i64)(x))
static bf16 narrow_bf16(f32 x) {
  const u32 u = as_uint(x);
  return x != x ? 0x7fff : (u + 0x7fffu + ((u >> 16) & 1u)) >> 16;
}
static f32 widen_f16(f16 x) { return vload_half(0, (const half*)&x); }
static f16 narrow_f16(f32 x) { f16 y; vstore_half_rte(x, 0, (half*)&y); return y; }
)opencl";

/// Nothing here relaxes the arithmetic, and division is exact where the device can make it so.
std::string optionsFor(const Device& device) {
  std::string options = "-cl-std=CL1.2 -w";
  if ((device.lacks & (1U << TRESTLE_F64)) == 0) options += " -DHAS_F64";
  if ((device.property<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
       CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0)
    options += " -cl-fp32-correctly-rounded-divide-sqrt";
  return options;
}

/// The macros that differ from one kernel to the next. ARGUMENT folds away where its index is a constant.
std::string headOf(const std::string& name, int addresses) {
  std::ostringstream head;
  head.imbue(std::locale::classic());
  head << "#undef FUNCTION\n#define FUNCTION " << name << '(';
  for (int i = 0; i < addresses; ++i) head << (i > 0 ? ", " : "") << "GLOBAL char* b" << i << ", u64 o" << i;
  head << ")\n#undef ARGUMENT\n#define ARGUMENT(i) (";
  for (int i = addresses - 1; i > 0; --i) head << "(i) == " << i << " ? b" << i << " + o" << i << " : ";
  head << "b0 + o0)\n";
  return head.str();
}

}  // namespace

class Program {
 public:
  explicit Program(const Device& device)
      : device_(device), source_(std::string(prelude) + device.codegen->common) {}

  bool isBuilt() const { return handle_ != nullptr; }

  std::string add(const std::string& text, int addresses) {
    std::string name = "run" + std::to_string(functions_++);
    source_ += headOf(name, addresses) + text;
    return name;
  }

  cl_program built() {
    if (isBuilt()) return handle_.get();
    const std::string options = optionsFor(device_);
    const std::string key = device_.detail + '\n' + text(clGetDeviceInfo, device_.id, CL_DEVICE_VERSION) +
                            '\n' + text(clGetDeviceInfo, device_.id, CL_DRIVER_VERSION) + '\n' + options +
                            source_;
    if (device_.cachesBinaries) handle_ = load(key, options);
    if (!isBuilt()) {
      handle_ = compile(options);
      if (device_.cachesBinaries) store(key);
    }
    source_ = {};
    return handle_.get();
  }

 private:
  using Handle = Owned<cl_program, clReleaseProgram>;

  cl_int build(const Handle& program, const std::string& options) const {
    return clBuildProgram(program.get(), 1, &device_.id, options.c_str(), nullptr, nullptr);
  }

  Handle compile(const std::string& options) const {
    const char* source = source_.c_str();
    Handle program(
        create("a program", clCreateProgramWithSource, device_.context.get(), 1, &source, nullptr));
    if (const cl_int status = build(program, options); status != CL_SUCCESS) {
      check(status, "compiling the plan's kernels",
            text(clGetProgramBuildInfo, program.get(), device_.id, CL_PROGRAM_BUILD_LOG));
    }
    return program;
  }

  /// Null if there is no entry, or the driver refuses it.
  Handle load(const std::string& key, const std::string& options) const {
    std::vector<unsigned char> binary;
    const auto keep = [](void* user, const void* value, int64_t bytes) {
      const auto* first = static_cast<const unsigned char*>(value);
      static_cast<std::vector<unsigned char>*>(user)->assign(first, first + bytes);
    };
    device_.codegen->load(key.c_str(), keep, &binary);
    if (binary.empty()) return nullptr;
    const size_t size = binary.size();
    const unsigned char* data = binary.data();
    Handle program(
        clCreateProgramWithBinary(device_.context.get(), 1, &device_.id, &size, &data, nullptr, nullptr));
    return program && build(program, options) == CL_SUCCESS ? std::move(program) : nullptr;
  }

  void store(const std::string& key) const {
    std::vector<unsigned char> binary(
        number<size_t>(clGetProgramInfo, handle_.get(), CL_PROGRAM_BINARY_SIZES));
    unsigned char* data = binary.data();
    if (clGetProgramInfo(handle_.get(), CL_PROGRAM_BINARIES, sizeof data, static_cast<void*>(&data),
                         nullptr) == CL_SUCCESS)
      device_.codegen->store(key.c_str(), data, std::ssize(binary));
  }

  const Device& device_;
  std::string source_;
  int functions_ = 0;
  Handle handle_;
};

KernelHandle Function::instantiate() const {
  return KernelHandle(create("a kernel", clCreateKernel, program->built(), name.c_str()));
}

Function Programs::add(const std::string& text, int addresses) {
  if (const auto found = known_.find(text); found != known_.end()) {
    if (const auto program = found->second.first.lock()) return {program, found->second.second};
  }
  std::shared_ptr<Program> program = newest_.lock();
  if (!program || program->isBuilt()) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.first.expired(); });
    newest_ = program = std::make_shared<Program>(device_);
  }
  const std::string name = program->add(text, addresses);
  known_[text] = {program, name};
  return {program, name};
}

}  // namespace trestle::opencl
