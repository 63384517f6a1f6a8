// What lies between products of 8-bit codes: rounding floats to codes, and maximum pooling.
#include "contexts/cpu/integer/microkernel.h"
#include "contexts/cpu/rules.h"
#include "graph/ops/window.h"

namespace trestle::cpu {
namespace {

class QuantizeKernel final : public Kernel {
 public:
  QuantizeKernel(const Call& call, int threads)
      : count_(call.outputs[0].shape.count()),
        workers_(workersFor(threads, static_cast<double>(count_) / 2)) {}

  void run(const Launch& launch) override {
    const auto floats = [&](int input) { return static_cast<const float*>(launch.inputs[input]); };
    parallel(workers_, [&](int worker) {
      const Range own = Range{0, count_}.share(worker, workers_, cacheLine);
      kernel_.quantize(static_cast<uint8_t*>(launch.outputs[0]) + own.first, floats(0) + own.first,
                       own.size(), *floats(1), *floats(2));
    });
  }

 private:
  const CodeKernel& kernel_ = codeKernel();
  int64_t count_;
  int workers_;
};

class PoolKernel final : public Kernel {
 public:
  PoolKernel(const Call& call, int threads)
      : window_(Window::from(call.attrs)),
        image_(call.inputs[0].shape),
        result_(call.outputs[0].shape),
        workers_(workersFor(threads, static_cast<double>(result_.with(1, divideUp(result_[1], 32)).count() *
                                                         (8 + window_.size.count())))),
        taps_(workspaceBytes, window_.size.count(), workers_) {}

  void run(const Launch& launch) override {
    parallel(workers_, [&](int worker) {
      const Range lines = Range{0, result_[0] * result_[2]}.share(worker, workers_);
      for (int64_t line = lines.first; line < lines.last; ++line)
        runLine(launch, line, taps_.in(launch.workspace, worker));
    });
  }

 private:
  /// The part of a window that lies in the image.
  Range inside(int axis, int64_t place) const {
    const int64_t first = (place * window_.stride[axis]) - window_.padBefore[axis];
    return {std::max<int64_t>(first, 0), std::min(first + window_.size[axis], image_[2 + axis])};
  }

  void runLine(const Launch& launch, int64_t line, int64_t* taps) const {
    const int64_t channels = image_[1];
    const int64_t pitch = image_[3] * channels;
    const Range rows = inside(0, line % result_[2]);
    const uint8_t* x = static_cast<const uint8_t*>(launch.inputs[0]) +
                       (((line / result_[2] * image_[2]) + rows.first) * pitch);
    uint8_t* y = static_cast<uint8_t*>(launch.outputs[0]) + (line * result_[3] * channels);
    // Column by column, so that a narrower window has the first few.
    for (int64_t k = 0; k < rows.size() * window_.size[1]; ++k)
      taps[k] = (k / rows.size() * channels) + (k % rows.size() * pitch);
    for (int64_t column = 0; column < result_[3]; ++column, y += channels) {
      const Range columns = inside(1, column);
      kernel_.largest(y, x + (columns.first * channels), taps, rows.size() * columns.size(), channels);
    }
  }

  const CodeKernel& kernel_ = codeKernel();
  Window window_;
  Dims image_;
  Dims result_;
  int workers_;
  Scratch<int64_t> taps_;
};

}  // namespace

KernelRule quantizeRule() {
  const auto claim = [](Call& call) {
    const auto isFloats = [](const Operand& input) { return input.dtype == DType::f32; };
    return call.outputs[0].dtype == DType::u8 && std::ranges::all_of(call.inputs, isFloats) &&
           call.inputs[1].shape.count() * call.inputs[2].shape.count() == 1 && followFirstInput(call);
  };
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<QuantizeKernel>(call, threadsOf(stream));
          }};
}

KernelRule integerPoolingRule() {
  const auto claim = [](Call& call) {
    call.inputs[0].require(channelsLast);
    call.outputs[0].require(channelsLast);
    return call.inputs[0].dtype == DType::u8;
  };
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<PoolKernel>(call, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
