// Convolutions and matrix products of 8-bit codes. As with floats, windows are read in place. The weights are
// a quarter of the size, so a panel goes through the whole depth at once and its sums are finished there.
#include "contexts/cpu/integer/microkernel.h"
#include "contexts/cpu/product/frame.h"
#include "contexts/cpu/rules.h"
#include "graph/ops/conv.h"

namespace trestle::cpu {
namespace {

using Conv = IntegerConv2d;

/// Longer sums could overflow.
constexpr int64_t mostDepth = INT32_MAX / 255 / 255;

class IntegerKernel final : public Kernel {
 public:
  IntegerKernel(const Call& call, int threads)
      : frame_(Convolution({&conv2dOp, call.attrs, {call.inputs[Conv::x]}, call.outputs})),
        filter_(call.inputs[Conv::filter]),
        isSteady_(filter_.steady && call.inputs[Conv::filterZero].steady),
        isDepthwise_(conv().groups > 1 && conv().groups == conv().channels &&
                     conv().groups == conv().filters),
        rounds_(call.attrs.integer("rounds") != 0),
        givesCodes_(call.outputs[0].dtype == DType::u8),
        windows_(frame_.windows().merged()),
        rows_(windows_.shape.count()) {
    if (call.inputs.size() > Conv::addend) addend_ = call.inputs[Conv::addend].dtype;
    layOut();
    divide(threads);
    padded_ = {workspaceBytes, copies() ? (conv().batch * frame_.size) + cacheLine : 0};
    aRows_ = {workspaceBytes, bandRows_, workers()};
    rowSums_ = {workspaceBytes, bandRows_, workers()};
  }

  void prepare(const Launch& launch) override {
    if (isSteady_) pack(launch);
  }

  void run(const Launch& launch) override {
    if (!isSteady_) pack(launch);
    const auto* x = static_cast<const uint8_t*>(launch.inputs[Conv::x]);
    if (copies()) {
      const auto zero = static_cast<uint8_t>(floatsOf(launch, Conv::numbers)[Conv::xZero]);
      const int padders = workersFor(workers(), static_cast<double>(conv().batch * frame_.size) / 8);
      parallel(padders,
               [&](int worker) { frame_.pad(padded_.in(launch.workspace), x, zero, worker, padders); });
      x = padded_.in(launch.workspace);
    }
    parallel(workers(), [&](int worker) { runShare(launch, x, worker); });
  }

 private:
  /// Some filters of one group.
  struct Panel {
    Range columns;
    /// In the image, and among the packed weights.
    int64_t channel;
    int64_t offset;
  };

  const Convolution& conv() const { return frame_.conv; }
  static const float* floatsOf(const Launch& launch, int input) {
    return static_cast<const float*>(launch.inputs[input]);
  }
  int workers() const { return rowParts_ * columnParts_; }
  int8_t* weights() const { return reinterpret_cast<int8_t*>(packed_.data()); }
  /// A step may read past its span, and so past the image. The copy has room for that.
  bool copies() const {
    return frame_.isPadded() || (isDepthwise_ ? conv().channels % kernel_.lanes : span_ % stepCodes) != 0;
  }
  int64_t bytesOfPanel(int64_t columns) const {
    return std::ssize(steps_) * roundUp(columns, kernel_.lanes) * stepCodes;
  }

  /// A window is spans of neighbouring codes, and each span takes whole steps.
  void layOut() {
    const Walk taps = frame_.taps();
    span_ = taps.shape[-1];
    const Walk steps{taps.shape.with(-1, divideUp(span_, stepCodes)), taps.strides.with(-1, stepCodes)};
    steps_.resize(steps.shape.count());
    steps.list({0, std::ssize(steps_)}, steps_.data());
    const int64_t groups = isDepthwise_ ? 1 : conv().groups;
    for (int64_t group = 0; group < groups; ++group) {
      const Range own = Range{0, conv().filters}.share(group, groups);
      for (int64_t first = own.first; first < own.last; first += kernel_.panelWidth) {
        panels_.push_back({own.piece(first, kernel_.panelWidth),
                           isDepthwise_ ? first : group * conv().channels / groups, packedBytes_});
        packedBytes_ += bytesOfPanel(panels_.back().columns.size());
      }
    }
  }

  /// Into the grid of shares whose slowest takes least time, counting what it must fetch.
  void divide(int threads) {
    const auto panels = std::ssize(panels_);
    const auto cycles = [&](int64_t rowParts, int64_t columnParts) {
      const int64_t rows = divideUp(rows_, rowParts);
      const int64_t bytes = divideUp(panels, columnParts) * packedBytes_ / panels;
      const int64_t image = conv().batch * frame_.size / rowParts;
      const int64_t moving = (rows * conv().filters / columnParts / 4) + ((bytes + image) / 16);
      return (static_cast<double>(rows) * static_cast<double>(bytes) / 100) + static_cast<double>(moving);
    };
    const int most = workersFor(threads, cycles(1, 1));
    for (int columns = 1; columns <= std::min<int64_t>(most, panels); ++columns) {
      if (columns > 1 && cycles(most / columns, columns) >= cycles(rowParts_, columnParts_)) continue;
      rowParts_ = most / columns;
      columnParts_ = columns;
    }
    // A band's windows stay in the second-level cache while every panel meets them.
    constexpr int64_t bandBytes = 256 << 10;
    const int64_t rowBytes = (conv().batch * frame_.size / rows_) + conv().filters;
    bandRows_ =
        evenLength(divideUp(rows_, rowParts_), std::clamp<int64_t>(bandBytes / rowBytes, 96, 1024), 6);
  }

  void pack(const Launch& launch) {
    // After the panels comes one of ones, which sums rows.
    packed_.allocate((packedBytes_ + bytesOfPanel(1)) / int64_t{sizeof(float)});
    std::fill_n(weights(), packedBytes_ + bytesOfPanel(1), 0);
    weightSums_.assign(conv().filters + kernel_.lanes, 0);
    weightZeros_ = weightSums_;
    const Walk taps{{filter_.shape[2], filter_.shape[3], filter_.shape[1]},
                    {filter_.strides[2], filter_.strides[3], filter_.strides[1]}};
    std::vector<int64_t> from(taps.shape.count());
    taps.list({0, std::ssize(from)}, from.data());
    // Where each term goes in a panel of that many columns.
    const auto placesFor = [&](int64_t columns) {
      std::vector<int64_t> places;
      for (int64_t k = 0; k < std::ssize(from); ++k) {
        const int64_t step = (k / span_ * divideUp(span_, stepCodes)) + (k % span_ / stepCodes);
        places.push_back((step * roundUp(columns, kernel_.lanes) * stepCodes) + (k % span_ % stepCodes));
      }
      return places;
    };
    for (const int64_t place : placesFor(1)) weights()[packedBytes_ + place] = 1;
    const int lift = filter_.dtype == DType::u8 ? 128 : 0;
    for (const Panel& panel : panels_) {
      const std::vector<int64_t> to = placesFor(panel.columns.size());
      for (int64_t f = panel.columns.first; f < panel.columns.last; ++f) {
        const uint8_t* codes =
            static_cast<const uint8_t*>(launch.inputs[Conv::filter]) + (f * filter_.strides[0]);
        int8_t* const column = weights() + panel.offset + ((f - panel.columns.first) * stepCodes);
        const int32_t zero = static_cast<int32_t>(floatsOf(launch, Conv::filterZero)[f]) - lift;
        int32_t sum = 0;
        for (size_t k = 0; k < from.size(); ++k) {
          const auto weight = static_cast<int8_t>(codes[from[k]] - lift);
          sum += weight - zero;
          if (isDepthwise_) {
            *reinterpret_cast<int32_t*>(column + to[k]) = weight - zero;
          } else {
            column[to[k]] = weight;
          }
        }
        weightSums_[f] = sum;
        weightZeros_[f] = isDepthwise_ ? 0 : zero;
      }
    }
    hasZeros_ = std::ranges::count(weightZeros_, 0) < std::ssize(weightZeros_);
  }

  CodeFinish finishFor(const Launch& launch, int64_t row, int64_t column) const {
    CodeFinish finish{.weightSums = &weightSums_[column],
                      .weightZeros = &weightZeros_[column],
                      .scale = floatsOf(launch, Conv::scale) + column,
                      .shift = floatsOf(launch, Conv::shift) + column,
                      .rounds = rounds_,
                      .pitch = conv().filters};
    std::copy_n(floatsOf(launch, Conv::numbers), Conv::numberCount, finish.numbers.begin());
    const int64_t corner = (row * conv().filters) + column;
    if (addend_ == DType::u8)
      finish.addendCodes = static_cast<const uint8_t*>(launch.inputs[Conv::addend]) + corner;
    if (addend_ == DType::f32) finish.addendFloats = floatsOf(launch, Conv::addend) + corner;
    if (givesCodes_) {
      finish.codes = static_cast<uint8_t*>(launch.outputs[0]) + corner;
    } else {
      finish.floats = static_cast<float*>(launch.outputs[0]) + corner;
    }
    return finish;
  }

  void runShare(const Launch& launch, const uint8_t* x, int worker) const {
    const Range rows = Range{0, rows_}.share(worker / columnParts_, rowParts_);
    const Range panels = Range{0, std::ssize(panels_)}.share(worker % columnParts_, columnParts_);
    int64_t* const aRows = aRows_.in(launch.workspace, worker);
    int32_t* const rowSums = hasZeros_ ? rowSums_.in(launch.workspace, worker) : nullptr;
    for (int64_t row = rows.first; row < rows.last; row += bandRows_) {
      const Range band = rows.piece(row, bandRows_);
      windows_.list(band, aRows);
      for (int64_t number = panels.first; number < panels.last; ++number) {
        const Panel& panel = panels_[number];
        CodeBlock block{x + panel.channel,
                        aRows,
                        steps_.data(),
                        band.size(),
                        std::ssize(steps_),
                        weights() + packedBytes_,
                        panel.columns.size(),
                        rowSums,
                        weights() + panels_[number + 1 < panels.last ? number + 1 : panels.first].offset,
                        finishFor(launch, row, panel.columns.first)};
        if (hasZeros_ && (number == panels.first || panel.channel != panels_[number - 1].channel))
          kernel_.sumRows(block, rowSums);
        block.b = weights() + panel.offset;
        (isDepthwise_ ? kernel_.depthwise : kernel_.multiply)(block);
      }
    }
  }

  const CodeKernel& kernel_ = codeKernel();
  Frame frame_;
  Operand filter_;
  bool isSteady_;
  bool isDepthwise_;
  bool rounds_;
  bool givesCodes_;
  std::optional<DType> addend_;
  Walk windows_;
  int64_t rows_;
  int64_t span_ = 0;
  std::vector<int64_t> steps_;
  std::vector<Panel> panels_;
  int rowParts_ = 1;
  int columnParts_ = 1;
  int64_t bandRows_ = 0;

  int64_t packedBytes_ = 0;
  Packed packed_;
  std::vector<int32_t> weightSums_;
  std::vector<int32_t> weightZeros_;
  bool hasZeros_ = false;
  Scratch<uint8_t> padded_;
  Scratch<int64_t> aRows_;
  Scratch<int32_t> rowSums_;
};

bool claim(Call& call) {
  if (call.inputs[Conv::filter].shape.with(0, 1).count() > mostDepth) return false;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Operand& input = call.inputs[i];
    if (i != Conv::filter) input.require(input.shape.size() == 4 ? channelsLast : Dims{0});
  }
  call.outputs[0].require(channelsLast);
  return true;
}

}  // namespace

KernelRule integerConvolutionRule() {
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<IntegerKernel>(call, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
