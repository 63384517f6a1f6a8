// The rows of a recurrence never meet. So each worker takes a few rows through all the steps, with no waiting
// between steps and with their states in its own cache.
#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/rules.h"
#include "engine/steps.h"

namespace trestle::cpu {
namespace {

/// The axis of rows in a state or a sequence.
constexpr int rowAxis = -2;

int64_t rowsOf(const Call& call) { return call.outputs[0].shape[rowAxis]; }

/// In bytes; 0 for an operand that all rows share.
int64_t rowPitch(const Call& call, const Operand& operand) {
  const bool isShared = &operand == call.inputs.data() || operand.shape[rowAxis] == 1;
  return isShared ? 0 : byteSize(operand.dtype, operand.strides[rowAxis]);
}

Call withRows(Call call, int64_t rows) {
  for (auto* operands : {&call.inputs, &call.outputs}) {
    for (Operand& operand : *operands) {
      const int64_t pitch = rowPitch(call, operand);
      if (pitch == 0) continue;
      operand.shape[rowAxis] = rows;
      operand.alignment = alignmentAt(operand.alignment, pitch);
    }
  }
  return call;
}

class RowSplitKernel final : public Kernel {
 public:
  RowSplitKernel(const Call& call, const KernelRule& stepped, const RunOptions& options, int workers)
      : call_(call), serial_(onOneThread(options)), shares_(workers) {
    int64_t bytes = 0;
    for (int worker = 0; worker < workers; ++worker) {
      Share& share = shares_[worker];
      share.rows = Range{0, rowsOf(call)}.share(worker, workers);
      share.bandRows = evenLength(share.rows.size(), 2 * rowGrain);
      for (const int64_t rows : {share.bandRows, share.rows.size() % share.bandRows}) {
        if (rows == 0) continue;
        share.kernels.push_back(stepped.create(withRows(call, rows), serial_));
        bytes = std::max(bytes, share.kernels.back()->workspaceBytes);
      }
      share.launch = {nullptr, std::vector<void*>(call.inputs.size()),
                      std::vector<void*>(call.outputs.size())};
    }
    memory_ = {workspaceBytes, bytes, workers};
  }

  void prepare(const Launch& launch) override {
    for (int worker = 0; worker < std::ssize(shares_); ++worker) {
      for (const auto& kernel : shares_[worker].kernels) kernel->prepare(from(launch, worker, 0));
    }
  }

  void run(const Launch& launch) override {
    parallel(static_cast<int>(shares_.size()), [&](int worker) {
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

  /// The launch for the band that starts at `row`.
  const Launch& from(const Launch& whole, int worker, int64_t row) {
    Launch& launch = shares_[worker].launch;
    const auto moved = [&](void* address, const Operand& operand) {
      return static_cast<std::byte*>(address) + (row * rowPitch(call_, operand));
    };
    std::ranges::transform(whole.inputs, call_.inputs, launch.inputs.begin(), moved);
    std::ranges::transform(whole.outputs, call_.outputs, launch.outputs.begin(), moved);
    launch.workspace = memory_.in(whole.workspace, worker);
    return launch;
  }

  Call call_;
  Stream serial_;
  std::vector<Share> shares_;
  Scratch<std::byte> memory_;
};

/// Every worker reads the whole matrix at every step. Beyond its own cache, that takes as long as multiplying
/// a few rows by it; and a large matrix makes steps so long that waiting between them does not count.
bool suitsRowSplit(const Call& call, int threads) {
  constexpr int64_t cachedBytes = 512 << 10;
  constexpr int64_t largeBytes = 4 << 20;
  constexpr int64_t fewRows = 2;
  const Operand& matrix = call.inputs[0];
  // Narrow floats may go to oneDNN, which must not be called from the team's threads.
  return matrix.dtype == DType::f32 && matrix.bytes() <= largeBytes &&
         (matrix.bytes() <= cachedBytes ? rowsOf(call) > 1 : rowsOf(call) >= fewRows * threads);
}

}  // namespace

KernelRule recurrenceRule(Context& context) {
  const KernelRule stepped = steppedRecurrenceRule(context);
  return {stepped.claim, [=](const Call& call, Stream& stream) -> std::unique_ptr<Kernel> {
            const int threads = threadsOf(stream);
            if (!suitsRowSplit(call, threads)) return stepped.create(call, stream);
            return std::make_unique<RowSplitKernel>(call, stepped, stream.options,
                                                    std::min<int64_t>(threads, rowsOf(call)));
          }};
}

}  // namespace trestle::cpu
