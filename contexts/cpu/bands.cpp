// Work in which rows never meet: a recurrence, or a chain of tasks. Each worker takes a band of rows through
// all of it, with no waiting in between and with the values in its own cache.
#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/rules.h"
#include "engine/planner/chains.h"
#include "engine/steps.h"
#include "graph/lists.h"

namespace trestle::cpu {
namespace {

struct Banding {
  int64_t rows;
  /// In one band.
  int64_t mostRows;
  /// For the call's inputs, then its outputs: the bytes from one row to the next, or 0 if all rows share it.
  std::vector<int64_t> pitches;
  /// A kernel for this many rows.
  std::function<std::unique_ptr<Kernel>(int64_t rows, Stream& stream)> create;
  /// Bands are multiples of this, but for the last.
  int64_t grain = 1;
};

class BandKernel final : public Kernel {
 public:
  BandKernel(const Call& call, const Banding& banding, const RunOptions& options, int threads)
      : pitches_(banding.pitches),
        serial_(onOneThread(options)),
        shares_(std::min<int64_t>(threads, banding.rows)) {
    int64_t bytes = 0;
    for (int worker = 0; worker < workers(); ++worker) {
      Share& share = shares_[worker];
      share.rows = Range{0, banding.rows}.share(worker, workers());
      share.bandRows =
          std::min(share.rows.size(), evenLength(share.rows.size(), banding.mostRows, banding.grain));
      for (const int64_t rows : {share.bandRows, share.rows.size() % share.bandRows}) {
        if (rows == 0) continue;
        share.kernels.push_back(banding.create(rows, serial_));
        bytes = std::max(bytes, share.kernels.back()->workspaceBytes);
      }
      share.launch = {nullptr, std::vector<void*>(call.inputs.size()),
                      std::vector<void*>(call.outputs.size())};
    }
    memory_ = {workspaceBytes, bytes, workers()};
  }

  void prepare(const Launch& launch) override {
    for (int worker = 0; worker < workers(); ++worker) {
      for (const auto& kernel : shares_[worker].kernels) kernel->prepare(from(launch, worker, 0));
    }
  }

  void run(const Launch& launch) override {
    parallel(workers(), [&](int worker) {
      const Share& share = shares_[worker];
      for (int64_t row = share.rows.first; row < share.rows.last; row += share.bandRows)
        share.kernels[row + share.bandRows <= share.rows.last ? 0 : 1]->run(from(launch, worker, row));
    });
  }

 private:
  struct alignas(cacheLine) Share {
    Range rows;
    int64_t bandRows = 0;
    /// For a whole band, and for a shorter last one.
    std::vector<std::unique_ptr<Kernel>> kernels;
    Launch launch;
  };

  static RunOptions onOneThread(RunOptions options) {
    options.threads = 1;
    return options;
  }

  int workers() const { return static_cast<int>(shares_.size()); }

  /// The launch for the band that starts at `row`.
  const Launch& from(const Launch& whole, int worker, int64_t row) {
    Launch& launch = shares_[worker].launch;
    auto pitch = pitches_.begin();
    for (size_t i = 0; i < whole.inputs.size(); ++i)
      launch.inputs[i] = static_cast<std::byte*>(whole.inputs[i]) + (row * *pitch++);
    for (size_t i = 0; i < whole.outputs.size(); ++i)
      launch.outputs[i] = static_cast<std::byte*>(whole.outputs[i]) + (row * *pitch++);
    launch.workspace = memory_.in(whole.workspace, worker);
    return launch;
  }

  std::vector<int64_t> pitches_;
  Stream serial_;
  std::vector<Share> shares_;
  Scratch<std::byte> memory_;
};

/// Every worker reads the whole matrix at every step. Beyond its own cache, that takes as long as multiplying
/// a few rows by it; and a large matrix makes steps so long that waiting between them does not count.
bool suitsBands(const std::vector<Operand>& matrices, int64_t rows, int64_t threads) {
  constexpr int64_t cachedBytes = 512 << 10;
  constexpr int64_t largeBytes = 4 << 20;
  int64_t bytes = 0;
  for (const Operand& matrix : matrices) bytes += matrix.bytes();
  // Narrow floats may go to oneDNN, which must not be called from the team's threads.
  return matrices[0].dtype == DType::f32 && bytes <= largeBytes &&
         rows >= 2 * (bytes <= cachedBytes ? 1 : threads);
}

std::unique_ptr<Kernel> createRecurrence(const KernelRule& stepped, const Call& call, Stream& stream) {
  constexpr int rowAxis = -2;
  const size_t stages = call.attrs.integer("stages");
  Banding banding{call.outputs[0].shape[rowAxis], 2 * rowGrain, std::vector<int64_t>(stages)};
  banding.grain = rowGrain / 4;
  if (!suitsBands(part(call.inputs, 0, stages), banding.rows, threadsOf(stream)))
    return stepped.create(call, stream);
  for (const Operand& operand : joined(part(call.inputs, stages), call.outputs))
    banding.pitches.push_back(
        operand.shape[rowAxis] == 1 ? 0 : byteSize(operand.dtype, operand.strides[rowAxis]));
  banding.create = [&](int64_t rows, Stream& serial) {
    Call band = call;
    auto pitch = banding.pitches.begin();
    for (auto* operands : {&band.inputs, &band.outputs}) {
      for (Operand& operand : *operands) {
        if (std::cmp_greater_equal(pitch - banding.pitches.begin(), stages))
          operand.shape[rowAxis] = std::min(operand.shape[rowAxis], rows);
        operand.alignment = alignmentAt(operand.alignment, *pitch++);
      }
    }
    return stepped.create(band, serial);
  };
  return std::make_unique<BandKernel>(call, banding, stream.options, threadsOf(stream));
}

std::unique_ptr<Kernel> createBandedChain(Context& context, const Call& call, Stream& stream) {
  Banding banding{call.attrs.integer("samples"), call.attrs.integer("band")};
  banding.create = [&](int64_t samples, Stream& own) { return createChain(call, samples, context, own); };
  // Samples that do not go round evenly are better shared task by task.
  const int threads = threadsOf(stream);
  if (banding.rows % threads != 0 && banding.rows < int64_t{4} * threads)
    return banding.create(banding.rows, stream);
  std::vector<int64_t> ofOutputs;
  for (const Call& part : call.parts) {
    for (size_t i = 0; i < part.inputs.size() + part.outputs.size(); ++i) {
      const Link link = Link::of(part, i);
      if (link.buffer < 0) (i < part.inputs.size() ? banding.pitches : ofOutputs).push_back(link.pitch);
    }
  }
  banding.pitches = joined(banding.pitches, ofOutputs);
  return std::make_unique<BandKernel>(call, banding, stream.options, threads);
}

}  // namespace

KernelRule recurrenceRule(Context& context) {
  const KernelRule stepped = steppedRecurrenceRule(context);
  return {stepped.claim,
          [=](const Call& call, Stream& stream) { return createRecurrence(stepped, call, stream); }};
}

KernelRule chainRule(Context& context) {
  return {nullptr,
          [&context](const Call& call, Stream& stream) { return createBandedChain(context, call, stream); }};
}

}  // namespace trestle::cpu
