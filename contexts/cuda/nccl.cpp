// Collectives between GPUs. They are captured like any other kernel, so they are nodes of the step's graph.
// NCCL needs every rank to capture and launch at the same moments, which Plan sees to.
#include <nccl.h>

#include <cstring>

#include "contexts/cuda/collectives.h"
#include "engine/ranks.h"
#include "graph/error.h"
#include "graph/ops/collective.h"

namespace trestle::cuda {
namespace {

void checkNccl(ncclResult_t status, std::string_view action) {
  if (status != ncclSuccess)
    throw Error("NCCL failed in {}: {}; NCCL_DEBUG=WARN tells more", action, ncclGetErrorString(status));
}

std::optional<ncclDataType_t> typeOf(DType dtype) {
  switch (dtype) {
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::f16: return ncclFloat16;
    case DType::bf16: return ncclBfloat16;
    case DType::i64: return ncclInt64;
    default: return std::nullopt;
  }
}

class NcclKernel final : public Kernel {
 public:
  NcclKernel(const Call& call, ncclComm_t ranks, Stream& stream)
      : op_(call.op),
        type_(typeOf(call.inputs[0].dtype).value()),
        count_(std::min(call.inputs[0].shape.count(), call.outputs[0].shape.count())),
        ranks_(ranks),
        queue_(static_cast<cudaStream_t>(stream.native())) {
    name = fmt::format("nccl {}", op_->name);
  }

  void run(const Launch& launch) override {
    const void* from = launch.inputs[0];
    void* to = launch.outputs[0];
    if (op_ == &allGatherOp) {
      checkNccl(ncclAllGather(from, to, count_, type_, ranks_, queue_), op_->name);
    } else {
      const auto sum = op_ == &allReduceOp ? ncclAllReduce : ncclReduceScatter;
      checkNccl(sum(from, to, count_, type_, ncclSum, ranks_, queue_), op_->name);
    }
  }

 private:
  const Op* op_;
  ncclDataType_t type_;
  /// Of one rank's row.
  size_t count_;
  ncclComm_t ranks_;
  cudaStream_t queue_;
};

}  // namespace

// The communicator is never destroyed: that would wait for every graph that has used it.
void trestleConnectNccl(const Device& device, KernelRule& rule) {
  Ranks& ranks = Ranks::world();
  const DeviceScope scope(device);
  ncclUniqueId id{};
  if (ranks.rank() == 0) checkNccl(ncclGetUniqueId(&id), "starting");
  std::memcpy(id.internal, ranks.gather("the start of NCCL", {id.internal, sizeof id.internal})[0].data(),
              sizeof id.internal);
  ncclComm_t all = nullptr;
  checkNccl(ncclCommInitRank(&all, ranks.size(), id, ranks.rank()), "connecting the GPUs");
  rule.claim = [size = ranks.size()](Call& call) {
    return typeOf(call.inputs[0].dtype) && call.attrs.integer("ranks") == size;
  };
  rule.create = [all](const Call& call, Stream& stream) {
    return std::make_unique<NcclKernel>(call, all, stream);
  };
}

}  // namespace trestle::cuda
