#include "matmul.h"

#include <clblast.h>

#include <algorithm>
#include <climits>
#include <numeric>

namespace trestle::opencl {
namespace {

int64_t count(const TrestleTensor& x) {
  return std::reduce(x.shape.at, x.shape.at + x.shape.rank, int64_t{1}, std::multiplies());
}

/// Axis -1 is the last.
int64_t at(const TrestleDims& dims, int axis) { return dims.at[std::max<int64_t>(dims.rank + axis, 0)]; }

/// c[m, n] = a[m, k] x b[k, n], with the leading axes of a as further rows.
struct Sizes {
  explicit Sizes(const TrestleCall& call)
      : n(at(call.inputs[1].shape, -1)), k(at(call.inputs[1].shape, -2)), m(count(call.inputs[0]) / k) {}
  int64_t n;
  int64_t k;
  int64_t m;
};

/// CLBlast wins where a GPU has enough tiles of the result to share out. It counts elements in 32 bits.
bool suitsClblast(const Device& device, const TrestleCall& call) {
  const auto [n, k, m] = Sizes(call);
  const int32_t dtype = call.inputs[0].dtype;
  return device.target.threads > 1 && (dtype == TRESTLE_F32 || dtype == TRESTLE_F64) &&
         call.outputs[0].dtype == dtype && count(call.inputs[1]) == k * n && std::min({m, n, k}) >= 64 &&
         m * n >= int64_t{1024} * device.target.processors && std::max({m * k, k * n, m * n}) < INT_MAX / 2;
}

/// Whether it is one matrix with no gaps, by rows or by columns.
bool isMatrix(const TrestleTensor& x) {
  const int64_t rows = at(x.shape, -2);
  const int64_t columns = at(x.shape, -1);
  const std::pair strides(at(x.strides, -2), at(x.strides, -1));
  return count(x) == rows * columns &&
         (strides == std::pair(columns, int64_t{1}) || strides == std::pair(int64_t{1}, rows));
}

/// An operand in a buffer that starts just before it, since its offset in the arena may not fit in 32 bits.
struct Matrix {
  Matrix(const Device& device, const TrestleTensor& x, TrestleMemory memory, size_t elementBytes)
      : order(at(x.strides, -1) == 1 ? clblast::Transpose::kNo : clblast::Transpose::kYes),
        leading(at(x.shape, order == clblast::Transpose::kNo ? -1 : -2)) {
    const size_t before =
        memory.offset % (device.property<cl_uint>(CL_DEVICE_MEM_BASE_ADDR_ALIGN) / CHAR_BIT);
    const cl_buffer_region region{memory.offset - before, before + (count(x) * elementBytes)};
    buffer.reset(create("a part of a buffer", clCreateSubBuffer, static_cast<cl_mem>(memory.buffer), 0,
                        CL_BUFFER_CREATE_TYPE_REGION, &region));
    offset = before / elementBytes;
  }

  clblast::Transpose order;
  size_t leading;
  Buffer buffer;
  size_t offset = 0;
};

}  // namespace

bool Matmul::claim(plugin::Device& device, TrestleCall& call) {
  if (!suitsClblast(static_cast<Device&>(device), call)) return Generated::claim(device, call);
  if (trestle_attribute(&call, "epilogue") != nullptr) return false;
  for (TrestleTensor& factor : std::span(call.inputs, 2)) {
    if (!isMatrix(factor)) trestle_require(&factor, nullptr);
  }
  trestle_require(call.outputs, nullptr);
  return true;
}

Matmul::Matmul(Stream& stream, const TrestleCall& call) : stream_(stream) {
  name = "matmul_clblast";
  if (suitsClblast(stream.device, call)) return;
  name = generated_.emplace(stream, call).name;
  workspaceBytes = generated_->workspaceBytes;
}

void Matmul::prepare(const TrestleLaunch& launch) {
  if (generated_) generated_->prepare(launch);
}

void Matmul::run(const TrestleLaunch& launch) {
  if (generated_) {
    generated_->run(launch);
  } else if (launch.call->inputs[0].dtype == TRESTLE_F32) {
    multiply<float>(launch);
  } else {
    multiply<double>(launch);
  }
}

template <class T>
void Matmul::multiply(const TrestleLaunch& launch) {
  const TrestleCall& call = *launch.call;
  const auto [n, k, m] = Sizes(call);
  const Matrix a(stream_.device, call.inputs[0], launch.inputs[0], sizeof(T));
  const Matrix b(stream_.device, call.inputs[1], launch.inputs[1], sizeof(T));
  const Matrix c(stream_.device, call.outputs[0], launch.outputs[0], sizeof(T));
  cl_command_queue queue = stream_.queue();
  size_t scratch = 0;
  // CLBlast's statuses include OpenCL's.
  check(static_cast<cl_int>(clblast::GemmTempBufferSize<T>(clblast::Layout::kRowMajor, a.order, b.order, m, n,
                                                           k, a.offset, a.leading, b.offset, b.leading,
                                                           c.offset, c.leading, &queue, scratch)),
        "sizing CLBlast's product");
  check(static_cast<cl_int>(clblast::Gemm<T>(clblast::Layout::kRowMajor, a.order, b.order, m, n, k, 1,
                                             a.buffer.get(), a.offset, a.leading, b.buffer.get(), b.offset,
                                             b.leading, 0, c.buffer.get(), c.offset, c.leading, &queue,
                                             nullptr, stream_.scratch(scratch))),
        "CLBlast's product");
}

}  // namespace trestle::opencl
