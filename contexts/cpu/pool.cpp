// Pooling and its gradients, channels-last, a vector of channels at a time.
#include "graph/ops/pool.h"

#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/pool.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<hn::ScalableTag<float>> integers;
constexpr hn::Rebind<uint8_t, hn::ScalableTag<float>> bytes;
using Taps = hn::Vec<std::remove_const_t<decltype(integers)>>;

HWY_INLINE void storeTaps(Taps taps, uint8_t* to, int64_t count) {
  uint8_t part[lanes];
  hn::StoreU(hn::DemoteTo(bytes, taps), bytes, count >= lanes ? to : part);
  if (count < lanes) std::copy_n(part, count, to);
}

/// The part of one window that lies inside the image.
struct Patch {
  /// In elements: its first pixel in the image, and the window's result.
  int64_t pixel;
  int64_t result;
  int64_t rows;
  int64_t columns;
  /// The tap number of its first pixel.
  int64_t tap;
};

struct Geometry {
  int64_t channels;
  /// From one row of the image to the next, in elements and in taps.
  int64_t pitch;
  int64_t tapPitch;
  /// Whether each pixel is in exactly one window.
  bool partitions;
  /// The operands: values with the image's shape or the result's, and the taps.
  const float* from;
  float* to;
  uint8_t* taps;
};

template <bool withTaps>
HWY_INLINE void maxPool(const Geometry& g, const Patch& patch, int64_t channel, int64_t count) {
  const float* x = g.from + patch.pixel + channel;
  Vector best = splat(-INFINITY);
  Taps tap = hn::Set(integers, static_cast<int32_t>(patch.tap));
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      const Vector value = load(x + (row * g.pitch) + (column * g.channels), count);
      // Greater or a NaN, unless a NaN has won already.
      const auto wins = hn::AndNot(hn::Le(value, best), hn::Eq(best, best));
      const auto number = static_cast<int32_t>(patch.tap + (row * g.tapPitch) + column);
      best = hn::IfThenElse(wins, value, best);
      tap = hn::IfThenElse(hn::RebindMask(integers, wins), hn::Set(integers, number), tap);
    }
  }
  store(best, g.to + patch.result + channel, count);
  if constexpr (withTaps) storeTaps(tap, g.taps + patch.result + channel, count);
}

HWY_INLINE Vector shareOf(const Patch& patch) {
  return splat(1 / static_cast<float>(patch.rows * patch.columns));
}

HWY_INLINE void averagePool(const Geometry& g, const Patch& patch, int64_t channel, int64_t count) {
  const float* x = g.from + patch.pixel + channel;
  Vector total = splat(0);
  for (int64_t row = 0; row < patch.rows; ++row) {
    Vector line = splat(0);
    for (int64_t column = 0; column < patch.columns; ++column)
      line = hn::Add(line, load(x + (row * g.pitch) + (column * g.channels), count));
    total = hn::Add(total, line);
  }
  store(hn::Mul(total, shareOf(patch)), g.to + patch.result + channel, count);
}

template <bool isMax>
HWY_INLINE void poolGrad(const Geometry& g, const Patch& patch, int64_t channel, int64_t count) {
  const Vector dy = load(g.from + patch.result + channel, count);
  const Taps tap = isMax ? loadBytes(g.taps + patch.result + channel, count) : hn::Zero(integers);
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      const auto number = static_cast<int32_t>(patch.tap + (row * g.tapPitch) + column);
      const auto won = hn::RebindMask(floats, hn::Eq(tap, hn::Set(integers, number)));
      const Vector term = isMax ? hn::IfThenElseZero(won, dy) : hn::Mul(dy, shareOf(patch));
      float* dx = g.to + patch.pixel + channel + (row * g.pitch) + (column * g.channels);
      store(g.partitions ? term : hn::Add(term, load(dx, count)), dx, count);
    }
  }
}

template <void (*apply)(const Geometry&, const Patch&, int64_t channel, int64_t count)>
class PoolKernel final : public Kernel {
 public:
  PoolKernel(const Call& call, int threads)
      : window_(Window::from(call.attrs)),
        isGradient_(call.attrs.has("image")),
        image_((isGradient_ ? call.outputs : call.inputs)[0].shape),
        result_((isGradient_ ? call.inputs : call.outputs)[0].shape) {
    for (const int axis : {0, 1}) {
      const int64_t size = window_.size[axis];
      partitions_ = partitions_ && window_.stride[axis] == size && window_.padBefore[axis] == 0 &&
                    result_[2 + axis] * size == image_[2 + axis];
    }
    const int64_t vectors = result_.with(1, divideUp(result_[1], lanes)).count();
    workers_ = workersFor(threads, static_cast<double>(vectors * (8 + (3 * window_.size.count()))));
  }

  void run(const Launch& launch) override {
    const std::vector<void*>& withTaps = isGradient_ ? launch.inputs : launch.outputs;
    const Geometry geometry{image_[1],
                            image_[3] * image_[1],
                            window_.size[1],
                            partitions_,
                            static_cast<const float*>(launch.inputs[0]),
                            static_cast<float*>(launch.outputs[0]),
                            static_cast<uint8_t*>(withTaps.back())};
    parallel(workers_, [&](int worker) { runShare(geometry, worker); });
  }

 private:
  /// Takes rows of the result. Where windows add into the same pixels, it takes whole images.
  HWY_NOINLINE void runShare(const Geometry g, int worker) const {
    const bool adds = isGradient_ && !partitions_;
    const int64_t height = image_[2];
    const int64_t width = image_[3];
    const int64_t across = result_[3];
    const int64_t stride = window_.stride[1];
    const int64_t padding = window_.padBefore[1];
    const Range lines = Range{0, result_[0] * result_[2]}.share(worker, workers_, adds ? result_[2] : 1);
    for (int64_t line = lines.first; line < lines.last; ++line) {
      const int64_t sample = line / result_[2];
      if (adds && line % result_[2] == 0)
        std::fill_n(g.to + (sample * height * g.pitch), height * g.pitch, 0.0F);
      const int64_t top = (line % result_[2] * window_.stride[0]) - window_.padBefore[0];
      const Range rows{std::max<int64_t>(top, 0), std::min(top + window_.size[0], height)};
      for (int64_t column = 0; column < across; ++column) {
        const int64_t left = (column * stride) - padding;
        const Range columns{std::max<int64_t>(left, 0), std::min(left + g.tapPitch, width)};
        Patch patch{(((sample * height) + rows.first) * g.pitch) + (columns.first * g.channels),
                    ((line * across) + column) * g.channels, rows.size(), columns.size(),
                    ((rows.first - top) * g.tapPitch) + columns.first - left};
        // The commonest window gets a copy of the code with its loops unrolled.
        if (patch.rows == 2 && patch.columns == 2) {
          runPatch(g, {patch.pixel, patch.result, 2, 2, patch.tap});
        } else {
          runPatch(g, patch);
        }
      }
    }
  }

  static HWY_INLINE void runPatch(const Geometry& g, const Patch& patch) {
    int64_t channel = 0;
    for (; channel + lanes <= g.channels; channel += lanes) apply(g, patch, channel, lanes);
    if (channel < g.channels) apply(g, patch, channel, g.channels % lanes);
  }

  Window window_;
  bool isGradient_;
  Dims image_;
  Dims result_;
  bool partitions_ = true;
  int workers_ = 1;
};

Kernel* newPoolKernel(const Call& call, int threads) {
  if (call.op == &maxPoolOp && call.outputs.size() == 1) return new PoolKernel<maxPool<false>>(call, threads);
  if (call.op == &maxPoolOp) return new PoolKernel<maxPool<true>>(call, threads);
  if (call.op == &averagePoolOp) return new PoolKernel<averagePool>(call, threads);
  if (call.op == &maxPoolGradOp) return new PoolKernel<poolGrad<true>>(call, threads);
  return new PoolKernel<poolGrad<false>>(call, threads);
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(newPoolKernel);

bool claim(Call& call) {
  for (auto* operands : {&call.inputs, &call.outputs}) {
    for (Operand& operand : *operands) {
      if (operand.dtype == DType::f64 || operand.dtype == DType::i32) return false;
      operand.require(channelsLast);
    }
  }
  return true;
}

}  // namespace

KernelRule poolingRule() {
  return widening({claim, [](const Call& call, Stream& stream) {
                     return std::unique_ptr<Kernel>(
                         HWY_DYNAMIC_DISPATCH(newPoolKernel)(call, threadsOf(stream)));
                   }});
}

}  // namespace trestle::cpu
#endif
