#include "contexts/cuda/collectives.h"

#include <set>

#include "engine/library.h"
#include "engine/ranks.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

/// With no `create` if the ranks must go through the host.
KernelRule connect(const Device& device) {
  KernelRule rule;
  if (!Ranks::areLaunched()) return rule;
  decltype(&trestleConnectNccl) connectNccl = nullptr;
  std::string problem;
  try {
    connectNccl = Library(Library::ownFolder() / "libtrestle_nccl.so")
                      .find<decltype(trestleConnectNccl)>("trestleConnectNccl");
    if (connectNccl == nullptr) throw Error("libtrestle_nccl.so is not from this build");
  } catch (const Error& error) {
    problem = fmt::format("NCCL cannot be loaded ({})", error.what());
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.number), "identifying the GPU");
  Ranks& ranks = Ranks::world();
  const auto gpus = ranks.gather("the choice of NCCL", {properties.uuid.bytes, sizeof properties.uuid.bytes});
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) problem = "some share a GPU";
  for (const std::string& reason : ranks.gather("the choice of NCCL", problem)) {
    if (reason.empty()) continue;
    warn("the ranks exchange gradients through the host, which is slow, because " + reason);
    return rule;
  }
  connectNccl(device, rule);
  return rule;
}

}  // namespace

KernelRule collectiveRule(const Device& device) {
  const auto nccl = std::make_shared<std::optional<KernelRule>>();
  return {.claim =
              [nccl, &device](Call& call) {
                if (!*nccl) *nccl = connect(device);
                return (*nccl)->create && (*nccl)->claim(call);
              },
          .create = [nccl](const Call& call, Stream& stream) { return (*nccl)->create(call, stream); }};
}

}  // namespace trestle::cuda
