#include "contexts/cuda/products.h"

#include "contexts/codegen/generator.h"
#include "contexts/common/epilogue.h"
#include "contexts/common/gemm.h"
#include "contexts/cuda/generated.h"
#include "contexts/cuda/libraries.h"
#include "graph/error.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle::cuda {
namespace {

/// The operands of any of the three convolutions, by the part that they play in the forward one.
template <class CallType>
auto filterAndResult(CallType& call) {
  if (withoutGroups(call.op) == &conv2dOp) return std::tie(call.inputs[1], call.outputs[0]);
  if (withoutGroups(call.op) == &conv2dGradInputOp) return std::tie(call.inputs[1], call.inputs[0]);
  return std::tie(call.outputs[0], call.inputs[1]);
}

/// A library's kernel, and then the epilogue as a kernel of its own.
class Unfused final : public Kernel {
 public:
  Unfused(std::unique_ptr<Kernel> product, size_t factors, std::unique_ptr<Kernel> epilogue)
      : product_(std::move(product)), factors_(factors), epilogue_(std::move(epilogue)) {
    name = product_->name + "+map";
    workspaceBytes = product_->workspaceBytes;
  }

  void prepare(const Launch& launch) override {
    product_->prepare(launch);
    epilogue_->prepare(launch);
  }
  void run(const Launch& launch) override {
    Launch factors = launch;
    factors.inputs.resize(factors_);
    product_->run(factors);
    epilogue_->run(launch);
  }

 private:
  std::unique_ptr<Kernel> product_;
  size_t factors_;
  std::unique_ptr<Kernel> epilogue_;
};

bool isMatmul(const Call& call) { return call.op == &matmulOp || call.op == &scaledMatmulOp; }

/// A batch whose axes do not merge, such as heads that lie inside rows, takes many launches. If they would be
/// short, it is cheaper to copy the factors so that one is enough.
void requireFewLaunches(Call& call) {
  Gemm::require(call);
  const Dims batch = Gemm(call).batch;
  const int64_t launches = batch.count() / std::ranges::max(batch);
  constexpr int64_t bytesWorthALaunch = int64_t{4} << 20;
  if (launches <= 2 || bytesMoved(call) > launches * bytesWorthALaunch) return;
  Call copied = call;
  for (const int factor : {0, 1}) {
    const Dims order = allAxes(call.inputs[factor].shape.size());
    if (!call.inputs[factor].isDense(order.with(-2, order[-1]).with(-1, order[-2])))
      copied.inputs[factor].require(order);
  }
  if (Gemm(copied).batch.size() == 1) call = std::move(copied);
}

Call withoutEpilogue(const Call& call) {
  return {call.op,
          isMatmul(call) ? Attrs{} : Window::from(call.attrs).attrs().with("groups", groupsOf(call.attrs)),
          {call.inputs.begin(), call.inputs.end() - (call.epilogue()->inputs - 1)},
          call.outputs};
}

Candidates libraryCandidates(const Call& call, CudaStream& stream) {
  const auto ask = isMatmul(call) ? cublasCandidates : convolutionCandidates;
  Candidates candidates = ask(call, stream);
  if (call.epilogue() == nullptr) return candidates;
  const codegen::Routine epilogue = codegen::generateEpilogue(call, stream.device.target);
  const Call bare = withoutEpilogue(call);
  for (const Candidate& plain : ask(bare, stream).list) {
    candidates.list.emplace_back([=, factors = bare.inputs.size(), &stream]() -> std::unique_ptr<Kernel> {
      std::unique_ptr<Kernel> product = plain();
      return product
                 ? std::make_unique<Unfused>(std::move(product), factors, createGenerated(epilogue, stream))
                 : nullptr;
    });
  }
  return candidates;
}

Candidates directCandidates(const Call& call, CudaStream& stream) {
  std::vector<codegen::Routine> routines;
  for (const int boldness : codegen::boldnesses)
    routines.push_back(codegen::generateProduct(call, stream.device.target, boldness));
  return generatedCandidates(routines, stream);
}

}  // namespace

// Matrix units want 16-byte rows of at least 8 values. Without them a library pads its operands in launches
// of their own, or falls back on slow kernels. The answer is the same for a product and for its two
// gradients.
bool isDirect(const Call& call) {
  constexpr double tiny = 0x1p20;
  constexpr double small = 0x1p25;
  const auto isRagged = [&](int64_t size) {
    return size < 8 || byteSize(call.outputs[0].dtype, size) % 16 != 0;
  };
  if (call.op == &matmulOp) {
    const Dims& result = call.outputs[0].shape;
    if (result.size() == Dims::maxRank) return false;  // A generated kernel needs an axis for the sum.
    const int64_t depth = call.inputs[0].shape[-1];

    const double work = static_cast<double>(result.count()) * static_cast<double>(depth);
    return work <=
           (isRagged(result[-1]) || isRagged(depth) || isRagged(result.count() / result[-1]) ? small : tiny);
  }
  const auto& [filter, result] = filterAndResult(call);
  const int64_t depth = filter.shape.count() / filter.shape[0];
  const double work = static_cast<double>(result.shape.count()) * static_cast<double>(depth);
  // So few products for each result take no longer than storing it, however many results there are.
  constexpr int64_t shallow = 32;
  if (groupsOf(call.attrs) == filter.shape[0] && filter.shape[1] == 1) return true;  // Depthwise.
  if (!isRagged(filter.shape[0]) && !isRagged(filter.shape[1])) return work <= tiny;
  return work <= small || depth <= shallow;
}

bool claimProduct(Call& call) {
  const bool direct = isDirect(call);
  if (call.op != &matmulOp) {
    const Dims channelsLast{0, 2, 3, 1};
    call.outputs[0].require(channelsLast);
    for (int i = 0; i < 2 && !direct; ++i) call.inputs[i].require(channelsLast);
    if (direct) std::get<0>(filterAndResult(call)).require({2, 3, 1, 0});
  }
  if (direct) return true;
  if (call.op == &matmulOp) requireFewLaunches(call);
  if (call.epilogue() == nullptr) return true;

  // Any other epilogue is better left to the planner, which may fuse it with what follows.
  const std::optional<Epilogue> epilogue = Epilogue::of(call, call.op == &matmulOp ? -1 : 1);
  if (!epilogue || epilogue->activation.value_or(Prim::relu) != Prim::relu) return false;
  const bool isGemm = call.op == &matmulOp || (call.op != &conv2dGradFilterOp && isPointwise(call));
  if (!isGemm && (withoutGroups(call.op) != &conv2dOp || !epilogue->bias)) return false;
  epilogue->require(call);
  return true;
}

// Both factors must lie along the sum, in whole lines of 16 bytes.
bool claimScaledProduct(Call& call) {
  const Dims order = allAxes(call.outputs[0].shape.size());
  Operand& b = call.inputs[1];
  if (b.shape.count() != b.shape[-2] * b.shape[-1] || b.shape[-2] % 16 != 0 || b.shape[-1] % 16 != 0 ||
      (call.inputs[0].dtype == DType::f8e5m2 && b.dtype == DType::f8e5m2)) {
    return false;
  }
  call.inputs[0].require(order);
  b.require(order.with(-2, order[-1]).with(-1, order[-2]));
  call.outputs[0].require(order);
  for (const int unit : {2, 3}) call.inputs[unit].require({});
  const std::optional<Epilogue> epilogue = Epilogue::of(call, -1);
  if (!epilogue || epilogue->activation) return false;
  epilogue->require(call);
  return true;
}

std::unique_ptr<Kernel> createScaledProduct(const Call& call, CudaStream& stream) {
  const DeviceScope scope(stream.device);
  std::unique_ptr<Kernel> kernel = choose(call, libraryCandidates(call, stream), stream);
  if (!kernel) throw Error("cuBLASLt has no kernel for {}; use precision = bf16", toString(call));
  return kernel;
}

std::unique_ptr<Kernel> createProduct(const Call& call, CudaStream& stream) {
  const DeviceScope scope(stream.device);
  std::unique_ptr<Kernel> kernel =
      isDirect(call) ? nullptr : choose(call, libraryCandidates(call, stream), stream);
  return kernel ? std::move(kernel) : choose(call, directCandidates(call, stream), stream);
}

}  // namespace trestle::cuda
