// Direct convolution: matrix products that read the image's windows in place.
#include "contexts/cpu/product/convolution.h"

#include "contexts/cpu/product/frame.h"
#include "contexts/cpu/rules.h"
#include "graph/ops/conv.h"

namespace trestle::cpu {
namespace {

/// Whether the call reads an image that lies plane by plane, as a batch arrives. With few channels it can.
bool readsPlanes(const Call& call) {
  constexpr int64_t fewChannels = 4;
  const Operand& x = call.inputs[0];
  return (call.op == &conv2dOp || call.op == &conv2dGradFilterOp) && x.shape[1] > 1 &&
         x.shape[1] <= fewChannels && x.isDense(allAxes(4));
}

/// With few filters most lanes of a vector would be idle. Neighbouring results can then be taken as one pixel
/// with `factor` times the filters, which are shifted copies of the real ones in a wider window.
struct Bundling {
  explicit Bundling(const Convolution& conv) : plain(conv), bundled(conv) {
    const int64_t stride = conv.window.stride[1];
    const auto cost = [&](int64_t pixels) {
      const int64_t vectors = divideUp(pixels * conv.filters, microkernel().lanes);
      return static_cast<double>((conv.window.size[1] + ((pixels - 1) * stride)) * vectors) /
             static_cast<double>(pixels);
    };
    constexpr int64_t mostPixels = 8;
    constexpr int64_t enoughResults = 1024;
    if (conv.groups > 1 || conv.window.dilation[1] != 1 || conv.result.with(1, 1).count() < enoughResults)
      return;
    for (int64_t pixels = 2; pixels <= mostPixels; ++pixels) {
      if (conv.result[3] % pixels == 0 && cost(pixels) < 0.9 * cost(factor)) factor = pixels;
    }
    bundled.window.size[1] += (factor - 1) * stride;
    bundled.window.stride[1] *= factor;
    bundled.result[3] /= factor;
    bundled.result[1] = bundled.filters *= factor;
  }

  int64_t filterFloats() const { return bundled.window.size.count() * bundled.channels * bundled.filters; }

  /// Calls action(offset in the real filter, offset in the bundled one) for each element of each copy.
  template <class Action>
  void forEachCopy(const Action& action) const {
    const int64_t line = plain.window.size[1] * plain.channels;
    for (int64_t copy = 0; copy < factor; ++copy) {
      for (int64_t row = 0; row < plain.window.size[0]; ++row) {
        const int64_t first =
            ((row * bundled.window.size[1]) + (copy * plain.window.stride[1])) * plain.channels;
        for (int64_t i = 0; i < line; ++i) {
          for (int64_t f = 0; f < plain.filters; ++f)
            action((((row * line) + i) * plain.filters) + f,
                   ((first + i) * bundled.filters) + (copy * plain.filters) + f);
        }
      }
    }
  }

  Convolution plain;
  Convolution bundled;
  int64_t factor = 1;
};

/// y = windows x filter, and dfilter = transposed windows x dy: one product with its two walks swapped.
class WindowProductKernel final : public Kernel {
 public:
  WindowProductKernel(const Call& call, int threads)
      : bundling_(Convolution(call)),
        frame_(bundling_.bundled, readsPlanes(call)),
        isForward_(withoutGroups(call.op) == &conv2dOp),
        isSteady_(call.inputs[1].steady),
        workers_(workersFor(threads, static_cast<double>(frame_.conv.batch * frame_.size) / 2)),
        product_({isForward_ ? frame_.windows() : frame_.taps(),
                  isForward_ ? frame_.taps() : frame_.windows(), frame_.conv.filters / frame_.conv.groups,
                  frame_.conv.filters, 1, frame_.conv.filters, keepsFilter()},
                 threads),
        memory_(workspaceBytes, product_.workspaceBytes),
        padded_(workspaceBytes, frame_.isPadded() ? frame_.conv.batch * frame_.size : 0),
        bundledFilter_(workspaceBytes,
                       bundling_.factor > 1 ? bundling_.filterFloats() + frame_.conv.filters : 0) {}

  void prepare(const Launch& launch) override {
    if (keepsFilter()) product_.keep(static_cast<const float*>(launch.inputs[1]));
  }

  void run(const Launch& launch) override {
    const auto* x = static_cast<const float*>(launch.inputs[0]);
    if (frame_.isPadded()) {
      parallel(workers_,
               [&](int worker) { frame_.pad(padded_.in(launch.workspace), x, 0.0F, worker, workers_); });
      x = padded_.in(launch.workspace);
    }
    const auto* right = static_cast<const float*>(launch.inputs[1]);
    auto* result = static_cast<float*>(launch.outputs[0]);
    Finish finish = finishOf(frame_.conv.epilogue, launch);
    float* const bundled = bundledFilter_.in(launch.workspace);
    if (bundling_.factor == 1) {
      const Convolution& conv = frame_.conv;
      for (int64_t group = 0; group < conv.groups; ++group) {
        const int64_t column = conv.filters / conv.groups * group;
        product_.run(x + (conv.channels / conv.groups * group), right + column, result + column,
                     finish.at(column, column), memory_.in(launch.workspace));
      }
    } else if (isForward_) {
      float* const bias = std::fill_n(bundled, bundling_.filterFloats(), 0.0F);
      bundling_.forEachCopy([&](int64_t real, int64_t copy) { bundled[copy] = right[real]; });
      if (finish.bias != nullptr) {
        for (int64_t f = 0; f < frame_.conv.filters; ++f) bias[f] = finish.bias[f % bundling_.plain.filters];
        finish.bias = bias;
      }
      product_.run(x, bundled, result, finish, memory_.in(launch.workspace));
    } else {
      product_.run(x, right, bundled, finish, memory_.in(launch.workspace));
      std::fill_n(result,
                  bundling_.plain.window.size.count() * frame_.conv.channels * bundling_.plain.filters, 0.0F);
      bundling_.forEachCopy([&](int64_t real, int64_t copy) { result[real] += bundled[copy]; });
    }
  }

 private:
  bool keepsFilter() const {
    return isForward_ && isSteady_ && bundling_.factor == 1 && frame_.conv.groups == 1;
  }

  Bundling bundling_;
  Frame frame_;
  bool isForward_;
  bool isSteady_;
  int workers_;
  Product product_;
  Scratch<std::byte> memory_;
  Scratch<float> padded_;
  /// And after it the bias.
  Scratch<float> bundledFilter_;
};

/// Each pixel of dy times the transposed filter is added onto its window in a padded dx, a row of taps at a
/// time. Unlike a convolution of dy, this multiplies no zeros, whatever the stride and padding.
class GradInputKernel final : public Kernel {
 public:
  GradInputKernel(const Call& call, int threads) : frame_(Convolution(call)) {
    const Convolution& conv = frame_.conv;
    const Walk taps = frame_.taps();
    span_ = taps.shape[-1];
    depth_ = conv.filters / conv.groups;
    spanStarts_.resize(taps.shape.count() / span_ * conv.groups);
    Walk{taps.shape.with(-1, conv.groups), taps.strides.with(-1, span_)}.list({0, std::ssize(spanStarts_)},
                                                                              spanStarts_.data());
    spanFloats_ = roundUp(span_, kernel_.lanes) * depth_;

    const int64_t pixels = conv.result[2] * conv.result[3];
    workers_ = workersFor(threads, static_cast<double>(conv.batch * pixels) *
                                       static_cast<double>(spanFloats_ * std::ssize(spanStarts_)) / 16);
    // Small images go several at a time, so that each panel of the filter meets enough rows.
    constexpr int64_t enoughPixels = 256;
    group_ = evenLength(divideUp(conv.batch, workers_), divideUp(enoughPixels, pixels));
    // Down the columns: an update would have to wait for its neighbour along a row, which it overlaps.
    const Dims shape{group_, conv.result[3], conv.result[2]};
    const Dims strides = frame_.windows().strides;
    dyRows_.resize(shape.count());
    dxRows_.resize(shape.count());
    Walk{shape, {pixels * conv.filters, conv.filters, conv.result[3] * conv.filters}}.list({0, shape.count()},
                                                                                           dyRows_.data());
    Walk{shape, {strides[0], strides[2], strides[1]}}.list({0, shape.count()}, dxRows_.data());
    for (int64_t filter = 0; filter < depth_; ++filter) dyDepth_.push_back(filter);

    panels_ = {workspaceBytes, spanFloats_, std::ssize(spanStarts_)};
    padded_ = {workspaceBytes, group_ * frame_.size, workers_};
  }

  void run(const Launch& launch) override {
    const int64_t filters = frame_.conv.filters;
    const Range spans{0, std::ssize(spanStarts_)};
    const int64_t panels = divideUp(span_, kernel_.panelWidth);
    const int packers = workersFor(workers_, static_cast<double>(spanFloats_ * spans.size()) / 2);
    parallel(packers, [&](int worker) {
      const Range share = Range{0, spans.size() * panels}.share(worker, packers);
      for (int64_t panel = share.first; panel < share.last; ++panel) {
        const Range columns = Range{0, span_}.piece(panel % panels * kernel_.panelWidth, kernel_.panelWidth);
        const int64_t span = panel / panels;
        const float* from = static_cast<const float*>(launch.inputs[1]) +
                            (span / frame_.conv.groups * span_ * filters) + firstFilter(span);
        kernel_.pack(panels_.in(launch.workspace, span) + (columns.first * depth_),
                     from + (columns.first * filters), 1, filters, depth_, columns.size());
      }
    });
    parallel(workers_, [&](int worker) {
      const Range samples = Range{0, frame_.conv.batch}.share(worker, workers_);
      for (int64_t sample = samples.first; sample < samples.last; sample += group_)
        runGroup(launch, samples.piece(sample, group_), padded_.in(launch.workspace, worker));
    });
  }

 private:
  int64_t firstFilter(int64_t span) const { return span % frame_.conv.groups * depth_; }

  void runGroup(const Launch& launch, Range samples, float* padded) const {
    const Convolution& conv = frame_.conv;
    const int64_t pixels = conv.result[2] * conv.result[3];
    const float* dy = static_cast<const float*>(launch.inputs[0]) + (samples.first * pixels * conv.filters);
    std::fill_n(padded, samples.size() * frame_.size, 0.0F);
    constexpr int64_t rowStep = 12 * rowGrain;
    const Range rows{0, samples.size() * pixels};
    for (int64_t row = 0; row < rows.last; row += rowStep) {
      for (int64_t span = 0; span < std::ssize(spanStarts_); ++span) {
        for (int64_t j = 0; j < span_; j += kernel_.panelWidth) {
          kernel_.multiply({dy + firstFilter(span), &dyRows_[row], dyDepth_.data(),
                            panels_.in(launch.workspace, span) + (j * depth_), padded + spanStarts_[span] + j,
                            &dxRows_[row], rows.piece(row, rowStep).size(), depth_,
                            std::min(kernel_.panelWidth, span_ - j), true});
        }
      }
    }
    const Finish finish = finishOf(conv.epilogue, launch);
    int64_t start = samples.first * conv.image[2] * frame_.line;
    for (int64_t sample = 0; sample < samples.size(); ++sample) {
      for (int64_t row = 0; row < conv.image[2]; ++row, start += frame_.line) {
        kernel_.sum(static_cast<float*>(launch.outputs[0]) + start,
                    padded + (sample * frame_.size) + frame_.corner + (row * frame_.pitch), 1, 0, frame_.line,
                    finish.at(0, start));
      }
    }
  }

  const Microkernel& kernel_ = microkernel();
  Frame frame_;
  /// The filters of one group.
  int64_t depth_;
  /// A span is a contiguous part of a window, within one group: its length, its size once packed, and where
  /// each starts.
  int64_t span_;
  int64_t spanFloats_;
  std::vector<int64_t> spanStarts_;
  int workers_;
  int64_t group_;
  std::vector<int64_t> dyRows_;
  std::vector<int64_t> dyDepth_;
  std::vector<int64_t> dxRows_;
  Scratch<float> panels_;
  Scratch<float> padded_;
};

/// Where each pixel is its own window, dx is just dy times the transposed filter.
class PointwiseGradInputKernel final : public Kernel {
 public:
  static bool suits(const Convolution& conv) {
    return conv.groups == 1 && conv.window.size.count() == 1 && conv.window.stride.count() == 1 &&
           !Frame(conv).isPadded();
  }

  PointwiseGradInputKernel(const Convolution& conv, int threads)
      : epilogue_(conv.epilogue),
        product_({{{conv.result.with(1, 1).count()}, {conv.filters}},
                  {{conv.filters}, {1}},
                  conv.channels,
                  1,
                  conv.filters},
                 threads) {
    workspaceBytes = product_.workspaceBytes;
  }

  void run(const Launch& launch) override {
    product_.run(static_cast<const float*>(launch.inputs[0]), static_cast<const float*>(launch.inputs[1]),
                 static_cast<float*>(launch.outputs[0]), finishOf(epilogue_, launch), launch.workspace);
  }

 private:
  Epilogue epilogue_;
  Product product_;
};

bool claim(Call& call) {
  const std::optional<Epilogue> epilogue = finishingOf(call, 1);
  const bool makesFilter = withoutGroups(call.op) == &conv2dGradFilterOp;
  if (!epilogue || call.outputs[0].dtype == DType::f64 || (makesFilter && call.epilogue() != nullptr) ||
      (withoutGroups(call.op) != &conv2dOp && epilogue->bias)) {
    return false;
  }
  const Dims filterOrder{2, 3, 1, 0};
  call.inputs[0].require(readsPlanes(call) ? allAxes(4) : channelsLast);
  call.inputs[1].require(makesFilter ? channelsLast : filterOrder);
  call.outputs[0].require(makesFilter ? filterOrder : channelsLast);
  epilogue->require(call);
  return true;
}

std::unique_ptr<Kernel> create(const Call& call, Stream& stream) {
  const int threads = threadsOf(stream);
  const Convolution conv(call);
  if (conv.groups > 1 && conv.channels == conv.groups && conv.filters == conv.groups)
    return depthwiseKernel(call, threads);
  if (auto kernel = winogradKernel(call, threads)) return kernel;
  if (withoutGroups(call.op) != &conv2dGradInputOp)
    return std::make_unique<WindowProductKernel>(call, threads);
  if (PointwiseGradInputKernel::suits(conv)) return std::make_unique<PointwiseGradInputKernel>(conv, threads);
  return std::make_unique<GradInputKernel>(call, threads);
}

}  // namespace

Convolution::Convolution(const Call& call)
    : window(Window::from(call.attrs)),
      image((withoutGroups(call.op) == &conv2dGradInputOp ? call.outputs : call.inputs)[0].shape),
      result(withoutGroups(call.op) == &conv2dOp
                 ? call.outputs[0].shape
                 : call.inputs[withoutGroups(call.op) == &conv2dGradFilterOp ? 1 : 0].shape),
      batch(image[0]),
      channels(image[1]),
      filters(result[1]),
      groups(groupsOf(call.attrs)),
      epilogue(finishingOf(call, 1).value()) {}

KernelRule convolutionRule() { return widening({claim, create, true}); }

}  // namespace trestle::cpu
