// The tuned engine for the host's processor.
#include <hwy/targets.h>

#include "contexts/cpu/onednn.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"
#include "engine/engine.h"
#include "engine/planner/chains.h"
#include "engine/planner/product_loops.h"
#include "engine/system.h"
#include "graph/encodings.h"
#include "graph/error.h"
#include "graph/ops/attention.h"
#include "graph/ops/biased_attention.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/codes.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/integer.h"
#include "graph/ops/matmul.h"
#include "graph/ops/pool.h"
#include "graph/ops/quantized.h"
#include "graph/ops/recurrence.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scan.h"
#include "graph/ops/sort.h"

namespace trestle::cpu {
namespace {

std::string_view instructionSet() {
  const int64_t targets = HWY_SUPPORTED_TARGETS & HWY_TARGETS;
  const int64_t best = targets & -targets;
  return best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best);
}

class FlushingReplay final : public Replay {
 public:
  explicit FlushingReplay(std::unique_ptr<Replay> inner) : inner_(std::move(inner)) {}

  void run() override {
    const SubnormalScope scope;
    inner_->run();
  }
  std::vector<double> profile() override {
    const SubnormalScope scope;
    return inner_->profile();
  }

 private:
  std::unique_ptr<Replay> inner_;
};

class CpuStream final : public Stream {
 public:
  using Stream::Stream;

  std::unique_ptr<Replay> record(std::vector<Launch> launches) override {
    return std::make_unique<FlushingReplay>(Stream::record(std::move(launches)));
  }
  int workersFor(double cycles) const override { return cpu::workersFor(threads_, cycles); }
  void parallel(int workers, void (*call)(const void*, int), const void* action) override {
    runWorkers(workers, call, action);
  }

 private:
  int threads_ = threadsOf(*this);
};

class CpuContext final : public Context {
 public:
  CpuContext() {
#if HWY_ARCH_ARM_A64 && !defined(HWY_NEON_WITHOUT_AES)
    // Left to choose for vqsort, which needs no AES, such a Highway prints a warning on a processor without
    // it.
    if (!hwy::GetChosenTarget().IsInitialized()) hwy::GetChosenTarget().Update(HWY_NEON);
#endif
    for (const Op* op : {&mapOp, &reduceOp, &loopOp, &togetherOp}) factory.add(*op, loopRule());
    for (const Op* op : {&maxPoolOp, &maxPoolGradOp, &averagePoolOp, &averagePoolGradOp})
      factory.add(*op, poolingRule());
    for (const Op* op : {&conv2dOp, &conv2dGradInputOp, &conv2dGradFilterOp})
      factory.add(*op, withOneDnn(convolutionRule()));
    for (const Op* op : {&groupedConv2dOp, &groupedConv2dGradInputOp, &groupedConv2dGradFilterOp})
      factory.add(*op, convolutionRule());
    factory.add(matmulOp, withOneDnn(matmulRule()));
    for (const Op* op : {&recurrenceOp, &stagedRecurrenceOp}) factory.add(*op, recurrenceRule(*this));
    factory.add(productLoopOp, productLoopRule());
    factory.add(storedProductOp, storedProductRule());
    factory.add(dequantizeOp, dequantizeRule());
    factory.add(quantizeLinearOp, quantizeRule());
    factory.add(integerConv2dOp, integerConvolutionRule());
    factory.add(integerMaxPoolOp, integerPoolingRule());
    factory.add(chainOp, chainRule(*this));
    for (const Op* op : {&attentionOp, &attentionGradOp, &biasedAttentionOp})
      factory.add(*op, attentionRule());
    factory.add(cachedAttentionOp, cachedAttentionRule());
    factory.add("rotate", rotateRule());
    factory.add(encodeOp, encodeRule());
    factory.add(assignOp, assignRule());
    factory.add(cumsumOp, cumsumRule());
    factory.add(gatherOp, gatherRule());
    factory.add(scatterAddOp, scatterAddRule());
    factory.add(nonzeroOp, nonzeroRule());
    factory.add(sortOp, sortRule());
    factory.add(argExtremeOp, argExtremeRule());
  }

  std::string detail() const override {
    const std::optional<std::string> version = oneDnnVersion();
    return fmt::format("{} cores, {}{}", availableCores(), instructionSet(),
                       version ? ", oneDNN " + *version : "");
  }

  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return std::make_unique<CpuStream>(options);
  }
  void* allocate(int64_t bytes) override { return os::allocate(bytes, bufferAlignment); }
  void release(void* memory) noexcept override { os::release(memory); }
};

const bool registered = Engine::Global().registerContext(
    "cpu", {.create = [] { return std::make_unique<CpuContext>(); }, .rank = 10});

}  // namespace
}  // namespace trestle::cpu
