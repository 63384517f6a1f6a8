// Convolutions with a filter for each channel, a vector of channels at a time. Padding is never written out.
#include "contexts/cpu/product/convolution.h"
#include "graph/ops/conv.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/product/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/product/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// A place in the filter, and the place in the source that it meets.
struct Tap {
  int64_t weight;
  int64_t source;
};

/// Evenly spaced places in the target that use the same taps. Their sources are those of the first place.
struct Run {
  int64_t first;
  int64_t count;
  std::vector<Tap> taps;
};

/// One axis of the target, cut into runs. The target is y and the source x; backward, they are dx and dy.
struct Axis {
  Axis(const Convolution& conv, int axis, bool isBackward)
      : targetSize((isBackward ? conv.image : conv.result)[2 + axis]),
        sourceSize((isBackward ? conv.result : conv.image)[2 + axis]),
        targetStep(isBackward ? conv.window.stride[axis] : 1),
        sourceStep(isBackward ? 1 : conv.window.stride[axis]) {
    for (int64_t place = 0; place < targetSize; ++place) {
      std::vector<Tap> taps;
      for (int64_t tap = 0; tap < conv.window.size[axis]; ++tap) {
        const int64_t shift = (tap * conv.window.dilation[axis]) - conv.window.padBefore[axis];
        const int64_t source = (place * sourceStep) + (isBackward ? -shift : shift);
        if (source >= 0 && source % targetStep == 0 && source / targetStep < sourceSize)
          taps.push_back({tap, source / targetStep});
      }
      const bool continues =
          place >= targetStep &&
          std::ranges::equal(taps, runs[runOf[place - targetStep]].taps, {}, &Tap::weight, &Tap::weight);
      runOf.push_back(continues ? runOf[place - targetStep] : runs.size());
      if (!continues) runs.push_back({place, 0, std::move(taps)});
      ++runs[runOf.back()].count;
    }
  }

  int64_t targetSize;
  int64_t sourceSize;
  /// From one place of a run to the next.
  int64_t targetStep;
  int64_t sourceStep;
  std::vector<Run> runs;
  std::vector<size_t> runOf;
};

/// A few pixels of a run in a row, and one vector of their channels. All but `count` is in elements.
struct Pixels {
  int64_t target;
  int64_t targetStep;
  int64_t source;
  int64_t sourceStep;
  int64_t channel;
  int64_t count;
};

/// Fetches an image in order, a row ahead of the work, which itself leaps from pixel to pixel.
struct Scout {
  HWY_INLINE void advance(int64_t vectors) {
    for (goal += vectors * pace; next < goal; next += lineFloats) __builtin_prefetch(next, 0, 2);
  }

  const float* next;
  /// Floats for each vector of the target.
  int64_t pace;
  const float* goal = next;
};

struct Correlate {
  template <int length>
  HWY_INLINE void apply(const Pixels& at, const std::vector<Tap>& taps) const {
    Vector sums[length];
    TRESTLE_UNROLL
    for (int i = 0; i < length; ++i) sums[i] = splat(0);
    for (const Tap& tap : taps) {
      const Vector weight = load(filter + tap.weight + at.channel, at.count);
      const float* from = source + at.source + tap.source + at.channel;
      TRESTLE_UNROLL
      for (int i = 0; i < length; ++i)
        sums[i] = hn::MulAdd(weight, load(from + (i * at.sourceStep), at.count), sums[i]);
    }
    TRESTLE_UNROLL
    for (int i = 0; i < length; ++i) {
      const int64_t offset = at.target + (i * at.targetStep) + at.channel;
      store(finished(sums[i], finish, at.channel, offset, at.count), target + offset, at.count);
    }
  }

  const float* source;
  const float* filter;
  float* target;
  Finish finish;
};

struct AddToFilter {
  template <int length>
  HWY_INLINE void apply(const Pixels& at, const std::vector<Tap>& taps) const {
    Vector slopes[length];
    TRESTLE_UNROLL
    for (int i = 0; i < length; ++i)
      slopes[i] = load(target + at.target + (i * at.targetStep) + at.channel, at.count);
    for (const Tap& tap : taps) {
      const float* from = source + at.source + tap.source + at.channel;
      Vector sum = splat(0);
      TRESTLE_UNROLL
      for (int i = 0; i < length; ++i)
        sum = hn::MulAdd(slopes[i], load(from + (i * at.sourceStep), at.count), sum);
      float* const to = filter + tap.weight + at.channel;
      store(hn::Add(sum, load(to, at.count)), to, at.count);
    }
  }

  /// x and dy.
  const float* source;
  const float* target;
  float* filter;
};

class DepthwiseKernel final : public Kernel {
 public:
  DepthwiseKernel(const Call& call, int threads)
      : conv_(call),
        makesFilter_(call.op == &groupedConv2dGradFilterOp),
        down_(conv_, 0, call.op == &groupedConv2dGradInputOp),
        across_(conv_, 1, call.op == &groupedConv2dGradInputOp),
        lines_{0, conv_.batch * down_.targetSize},
        filterFloats_(conv_.window.size.count() * conv_.channels),
        workers_(workersFor(threads, static_cast<double>(conv_.result.with(1, 1).count()) *
                                         static_cast<double>(divideUp(filterFloats_, lanes)))) {
    for (const Run& rows : down_.runs) {
      std::vector<Run>& runs = runs_.emplace_back();
      for (const Run& columns : across_.runs) {
        Run& run = runs.emplace_back(Run{columns.first, columns.count});
        for (const Tap& row : rows.taps) {
          for (const Tap& column : columns.taps) {
            run.taps.push_back({((row.weight * conv_.window.size[1]) + column.weight) * conv_.channels,
                                ((row.source * across_.sourceSize) + column.source) * conv_.channels});
          }
        }
      }
    }
    if (!makesFilter_) return;
    // Summing in chunks keeps long sums accurate.
    constexpr int64_t chunkPixels = 2048;
    chunks_ = roundUp(divideUp(lines_.size(), divideUp(chunkPixels, across_.targetSize)), workers_);
    partials_ = {workspaceBytes, chunks_ * filterFloats_};
  }

  void run(const Launch& launch) override {
    const auto* first = static_cast<const float*>(launch.inputs[0]);
    const auto* second = static_cast<const float*>(launch.inputs[1]);
    auto* result = static_cast<float*>(launch.outputs[0]);
    if (!makesFilter_) {
      const Correlate correlate{first, second, result, finishOf(conv_.epilogue, launch)};
      parallel(workers_, [&](int worker) { runLines(correlate, lines_.share(worker, workers_)); });
      return;
    }
    float* const partials = partials_.in(launch.workspace);
    parallel(workers_, [&](int worker) {
      const Range chunks = Range{0, chunks_}.share(worker, workers_);
      for (int64_t chunk = chunks.first; chunk < chunks.last; ++chunk) {
        float* const sums = partials + (chunk * filterFloats_);
        std::fill_n(sums, filterFloats_, 0.0F);
        runLines(AddToFilter{first, second, sums}, lines_.share(chunk, chunks_));
      }
    });
    microkernel().sum(result, partials, chunks_, filterFloats_, filterFloats_, {});
  }

 private:
  template <class Work>
  HWY_NOINLINE void runLines(const Work work, Range lines) const {
    const int64_t channels = conv_.channels;
    for (int64_t line = lines.first; line < lines.last; ++line) {
      const int64_t row = line % down_.targetSize;
      const size_t number = down_.runOf[row];
      const int64_t source = (line / down_.targetSize * down_.sourceSize) +
                             ((row - down_.runs[number].first) / down_.targetStep * down_.sourceStep);
      const int64_t sourceRow = across_.sourceSize * channels;
      const std::vector<Tap>& rows = down_.runs[number].taps;
      const int64_t unread =
          source + 1 + (rows.empty() ? 0 : std::max(rows.front().source, rows.back().source));
      std::array scouts{Scout{work.source + (unread * sourceRow),
                              lanes * down_.sourceStep * across_.sourceStep / across_.targetStep},
                        Scout{work.target + ((line + 1) * across_.targetSize * channels), lanes}};
      if (isCached_) scouts[0].pace = scouts[1].pace = 0;
      for (const Run& run : runs_[number]) {
        runPixels<8>(work, scouts,
                     {((line * across_.targetSize) + run.first) * channels, across_.targetStep * channels,
                      source * sourceRow, across_.sourceStep * channels},
                     run.count, channels, run.taps);
      }
    }
  }

  /// Takes `length` pixels at a time, and the rest in shorter pieces.
  template <int length, class Work>
  static HWY_INLINE void runPixels(const Work& work, std::array<Scout, 2>& scouts, Pixels at, int64_t pixels,
                                   int64_t channels, const std::vector<Tap>& taps) {
    for (; pixels >= length; pixels -= length) {
      at.count = lanes;
      for (at.channel = 0; at.channel + lanes <= channels; at.channel += lanes) {
        scouts[0].advance(length);
        scouts[1].advance(length);
        work.template apply<length>(at, taps);
      }
      at.count = channels % lanes;
      if (at.count > 0) work.template apply<length>(at, taps);
      at.target += length * at.targetStep;
      at.source += length * at.sourceStep;
    }
    if constexpr (length > 1) runPixels<length / 2>(work, scouts, at, pixels, channels, taps);
  }

  static constexpr int64_t cachedFloats = 1 << 19;

  Convolution conv_;
  bool isCached_ = conv_.image.count() <= cachedFloats;
  bool makesFilter_;
  Axis down_;
  Axis across_;
  /// The rows of all of the target's images.
  Range lines_;
  int64_t filterFloats_;
  int workers_;
  /// For each run of rows: the runs along such a row, with their taps in elements.
  std::vector<std::vector<Run>> runs_;
  int64_t chunks_ = 0;
  Scratch<float> partials_;
};

Kernel* newDepthwiseKernel(const Call& call, int threads) { return new DepthwiseKernel(call, threads); }

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(newDepthwiseKernel);
std::unique_ptr<Kernel> depthwiseKernel(const Call& call, int threads) {
  return std::unique_ptr<Kernel>(HWY_DYNAMIC_DISPATCH(newDepthwiseKernel)(call, threads));
}

}  // namespace trestle::cpu
#endif
