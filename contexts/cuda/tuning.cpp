#include "contexts/cuda/tuning.h"

#include <charconv>

#include "contexts/codegen/cache.h"
#include "contexts/cuda/replay.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

/// SIZE_MAX if there is none.
size_t cachedChoice(const std::string& key) {
  const std::string text = codegen::loadCached(key).value_or("");
  size_t number = SIZE_MAX;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// Memory to try a call's kernels on.
class Scratch {
 public:
  Scratch(const Call& call, int64_t workspaceBytes, CudaStream& stream) {
    const auto filled = [&](int64_t bytes) {
      void* memory = memory_.emplace_back(allocateDeviceMemory(bytes)).get();
      // A modest number in every float type: zeros would run faster than data does.
      check(cudaMemsetAsync(memory, 0x3b, bytes, stream.queue()), "filling memory");
      return memory;
    };
    const auto operand = [&](const Operand& operand) {
      int64_t last = 0;
      for (int axis = 0; axis < operand.shape.size(); ++axis)
        last += (operand.shape[axis] - 1) * operand.strides[axis];
      return filled(byteSize(operand.dtype, last + 1));
    };
    std::ranges::transform(call.inputs, std::back_inserter(launch.inputs), operand);
    std::ranges::transform(call.outputs, std::back_inserter(launch.outputs), operand);
    if (workspaceBytes > 0) launch.workspace = filled(workspaceBytes);
  }

  Launch launch;

 private:
  std::vector<DeviceMemory> memory_;
};

/// Holds the candidates until it has to know the winner, so that those of a whole plan compile together.
class Contest final : public Kernel {
 public:
  using Entries = std::map<size_t, std::unique_ptr<Kernel>>;

  Contest(Call call, std::string key, Entries entries, CudaStream& stream)
      : call_(std::move(call)), key_(std::move(key)), entries_(std::move(entries)), stream_(stream) {
    for (const auto& entry : entries_)
      workspaceBytes = std::max(workspaceBytes, entry.second->workspaceBytes);
    name = entries_.begin()->second->name;
    // The plan would keep room for the losers.
    constexpr int64_t negligible = int64_t{1} << 20;
    if (workspaceBytes > negligible) workspaceBytes = winner().workspaceBytes;
  }

  void prepare(const Launch& launch) override { winner().prepare(launch); }
  void run(const Launch& launch) override { winner().run(launch); }

 private:
  Kernel& winner() {
    if (entries_.size() > 1) {
      // An earlier layer of this plan may have had the same call.
      size_t fastest = cachedChoice(key_);
      if (!entries_.contains(fastest)) {
        fastest = findFastest();
      }
      std::erase_if(entries_, [&](const auto& entry) { return entry.first != fastest; });
      name = entries_.at(fastest)->name;
    }
    return *entries_.begin()->second;
  }

  size_t findFastest() {
    const DeviceScope scope(stream_.device);
    std::optional<Scratch> scratch;
    try {
      scratch.emplace(call_, workspaceBytes, stream_);
    } catch (const Error&) {
      return entries_.begin()
          ->first;  // A model that only just fits has no room for a second set of operands.
    }
    Launch& launch = scratch->launch;
    std::pair best{HUGE_VAL, entries_.begin()->first};
    for (const auto& [number, kernel] : entries_) {
      launch.kernel = kernel.get();
      kernel->prepare(launch);
      const double once = timeLaunch(stream_, launch, 1);
      constexpr double enough = 3e-4;
      const int runs = std::clamp(static_cast<int>(enough / once), 1, 20);
      best = std::min(best, {timeLaunch(stream_, launch, runs), number});
    }
    codegen::storeCached(key_, std::to_string(best.second));
    return best.second;
  }

  Call call_;
  std::string key_;
  Entries entries_;
  CudaStream& stream_;
};

}  // namespace

int64_t workspaceLimit(const Call& call) { return std::max(int64_t{32} << 20, 2 * bytesMoved(call)); }

std::unique_ptr<Kernel> choose(const Call& call, const Candidates& candidates, CudaStream& stream) {
  const bool timed = !stream.options.deterministic;
  const std::string key = fmt::format("{} on {}, tf32 {}\n{}", candidates.source, stream.device.name,
                                      stream.options.tf32, toString(call));
  if (const size_t cached = cachedChoice(key); timed && cached < candidates.list.size()) {
    if (std::unique_ptr<Kernel> kernel = candidates.list[cached]()) return kernel;
  }
  Contest::Entries entries;
  for (size_t number = 0; number < candidates.list.size(); ++number) {
    std::unique_ptr<Kernel> kernel = candidates.list[number]();
    if (kernel && !timed) return kernel;
    if (kernel) entries.emplace(number, std::move(kernel));
  }
  return entries.empty() ? nullptr : std::make_unique<Contest>(call, key, std::move(entries), stream);
}

}  // namespace trestle::cuda
