#include "test/support/remote.h"

#include <bit>
#include <random>

#include "engine/context.h"
#include "engine/engine.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace trestle::test {
namespace {

/// Between a host address and a remote one, which no processor can follow.
void* flip(const void* address) {
  return address == nullptr ? nullptr
                            : std::bit_cast<void*>(std::bit_cast<uintptr_t>(address) ^ (uintptr_t{1} << 54U));
}

Launch onHost(Launch launch) {
  for (void*& address : launch.inputs) address = flip(address);
  for (void*& address : launch.outputs) address = flip(address);
  launch.workspace = flip(launch.workspace);
  return launch;
}

Context& cpu() { return Engine::Global().getRegisteredContext("cpu"); }

class RemoteKernel final : public Kernel {
 public:
  explicit RemoteKernel(std::unique_ptr<Kernel> inner) : inner_(std::move(inner)) {
    workspaceBytes = inner_->workspaceBytes;
  }
  void prepare(const Launch& launch) override { inner_->prepare(onHost(launch)); }
  void run(const Launch& launch) override { inner_->run(onHost(launch)); }

 private:
  std::unique_ptr<Kernel> inner_;
};

class ShuffledReplay final : public Replay {
 public:
  explicit ShuffledReplay(std::vector<Launch> launches) : launches_(std::move(launches)) {}

  void run() override {
    std::vector<bool> done(launches_.size());
    for (size_t count = 0; count < done.size(); ++count) {
      std::vector<size_t> ready;
      for (size_t i = 0; i < done.size(); ++i) {
        if (!done[i] && std::ranges::all_of(launches_[i].after, [&](int earlier) { return done[earlier]; }))
          ready.push_back(i);
      }
      // Mostly the latest that is allowed, which is the furthest from program order.
      const size_t next = random_() % 4 == 0 ? ready[random_() % ready.size()] : ready.back();
      launches_[next].kernel->run(launches_[next]);
      done[next] = true;
    }
  }

  std::vector<double> profile() override {
    run();
    return std::vector<double>(launches_.size());
  }

 private:
  std::vector<Launch> launches_;
  std::mt19937 random_;
};

class RemoteStream final : public Stream {
 public:
  explicit RemoteStream(const RunOptions& options) : Stream(options), inner(cpu().createStream(options)) {}
  void upload(void* device, const void* host, int64_t bytes) override {
    inner->upload(flip(device), host, bytes);
  }
  void download(void* host, const void* device, int64_t bytes) override {
    inner->download(host, flip(device), bytes);
  }
  std::unique_ptr<Replay> record(std::vector<Launch> launches) override {
    return std::make_unique<ShuffledReplay>(std::move(launches));
  }

  std::unique_ptr<Stream> inner;
};

class RemoteContext final : public Context {
 public:
  RemoteContext() {
    for (const Op* op : {&mapOp, &reduceOp, &matmulOp, &gatherOp, &scatterAddOp, &loopOp}) {
      factory.add(*op, {[](Call& call) { return cpu().factory.claim(call); },
                        [](const Call& call, Stream& stream) {
                          return std::make_unique<RemoteKernel>(
                              cpu().factory.create(call, *dynamic_cast<RemoteStream&>(stream).inner));
                        }});
    }
  }

  std::string detail() const override { return "the cpu engine behind addresses that the host cannot read"; }
  void* allocate(int64_t bytes) override { return flip(cpu().allocate(bytes)); }
  void release(void* memory) noexcept override { cpu().release(flip(memory)); }
  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return std::make_unique<RemoteStream>(options);
  }
  bool isHost() const override { return false; }
  bool isConcurrent() const override { return true; }
};

}  // namespace

const char* remoteEngine() {
  [[maybe_unused]] static const bool registered =
      Engine::Global().registerContext("remote", {[] { return std::make_unique<RemoteContext>(); }});
  return "remote";
}

}  // namespace trestle::test
