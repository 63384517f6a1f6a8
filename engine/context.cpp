#include "engine/context.h"

#include <chrono>
#include <cstring>
#include <new>
#include <utility>

#include "engine/system.h"
#include "graph/error.h"

namespace trestle {
namespace {

class SerialReplay final : public Replay {
 public:
  SerialReplay(Stream& stream, std::vector<Launch> launches)
      : stream_(stream), launches_(std::move(launches)) {}

  void run() override { stream_.run(launches_); }

  std::vector<double> profile() override {
    std::vector<double> seconds;
    stream_.synchronize();
    for (const Launch& launch : launches_) {
      const auto began = std::chrono::steady_clock::now();
      start(launch);
      stream_.synchronize();
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    }
    return seconds;
  }

 private:
  Stream& stream_;
  std::vector<Launch> launches_;
};

}  // namespace

void start(const Launch& launch) {
  try {
    launch.kernel->run(launch);
  } catch (const std::exception& error) {
    throw Error("{}{} failed: {}", launch.layers.empty() ? "" : "[" + launch.layers + "] ",
                launch.kernel->name, error.what());
  }
}

void Stream::run(const std::vector<Launch>& launches) {
  for (const Launch& launch : launches) start(launch);
}

void Stream::parallel(int workers, void (*call)(const void*, int), const void* action) {
  for (int worker = 0; worker < workers; ++worker) call(action, worker);
}

void Stream::upload(void* device, const void* host, int64_t bytes) { std::memcpy(device, host, bytes); }
void Stream::download(void* host, const void* device, int64_t bytes) { std::memcpy(host, device, bytes); }

std::unique_ptr<Replay> Stream::record(std::vector<Launch> launches) {
  return std::make_unique<SerialReplay>(*this, std::move(launches));
}

void KernelFactory::add(std::string_view op, KernelRule rule) {
  const std::scoped_lock lock(mutex_);
  rules_[std::string(op)] = std::make_shared<const KernelRule>(std::move(rule));
}

std::shared_ptr<const KernelRule> KernelFactory::find(const Op* op) const {
  const std::scoped_lock lock(mutex_);
  const auto found = rules_.find(op->name);
  return found == rules_.end() ? nullptr : found->second;
}

bool KernelFactory::claim(Call& call) const {
  const auto rule = find(call.op);
  return rule && (rule->epilogues || call.epilogue() == nullptr) && (!rule->claim || rule->claim(call));
}

bool KernelFactory::takesAnyOutputLayout(const Op* op) const {
  const auto rule = find(op);
  return rule && rule->anyOutputLayout;
}

std::unique_ptr<Kernel> KernelFactory::create(const Call& call, Stream& stream) const {
  const auto rule = find(call.op);
  std::unique_ptr<Kernel> kernel = rule ? rule->create(call, stream) : nullptr;
  if (!kernel) throw Error("there is no kernel for {}", toString(call));
  if (kernel->name.empty()) kernel->name = call.op->name;
  return kernel;
}

void* Context::allocate(int64_t bytes) {
  return operator new(bytes, std::align_val_t{bufferAlignment}, std::nothrow);
}
void Context::release(void* memory) noexcept { operator delete(memory, std::align_val_t{bufferAlignment}); }
std::unique_ptr<Stream> Context::createStream(const RunOptions& options) {
  return std::make_unique<Stream>(options);
}

std::byte* tryToAllocate(Context& context, int64_t bytes) {
  // A system that always overcommits grants more than it has, and then kills the process that uses it.
  if (context.isHost() && bytes > os::totalMemoryBytes()) return nullptr;
  return static_cast<std::byte*>(context.allocate(std::max<int64_t>(bytes, 1)));
}

Memory::Memory(Context& context, int64_t bytes, std::string_view purpose)
    : data_(tryToAllocate(context, bytes), Release{&context}), bytes_(bytes) {
  if (!data_) {
    throw Error(
        "out of memory on the engine '{}': {} needs {:.1f} MiB; try recompute = true, or a smaller "
        "batch_size or model",
        context.name, purpose, static_cast<double>(bytes) / 0x1p20);
  }
}

}  // namespace trestle
