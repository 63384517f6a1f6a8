// The engine: devices, streams, and routines as kernels that the driver compiles.
#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include <trestle_plugin.hpp>

#include "driver.h"
#include "routine.h"

namespace trestle::ptx {
namespace {

/// Makes a context current for a while. Other CUDA code on the thread finds its own as it left it.
class Current : plugin::Object {
 public:
  explicit Current(Handle context) : pushed_(driver().pushContext.unchecked(context) == 0) {}
  ~Current() override {
    Handle popped = nullptr;
    if (pushed_) driver().popContext.unchecked(&popped);
  }

 private:
  bool pushed_;
};

/// Something of the driver's, and how to give it back.
class Owned : plugin::Object {
 public:
  Owned(Handle context, const DriverFunction<Handle>& destroy) : context_(context), destroy_(destroy) {}
  ~Owned() override {
    const Current current(context_);
    if (handle != nullptr) destroy_.unchecked(handle);
  }

  Handle handle = nullptr;

 private:
  Handle context_;
  const DriverFunction<Handle>& destroy_;
};

Address addressOf(TrestleMemory memory) { return std::bit_cast<Address>(memory.buffer) + memory.offset; }

class Device final : public plugin::Device {
 public:
  Device(const TrestleHost& /*host*/, int number) {
    constexpr int capabilityMajor = 75;
    constexpr int capabilityMinor = 76;
    int devices = 0;
    int device = 0;
    int major = 0;
    int minor = 0;
    std::array<char, 128> name{};
    driver().init(0);
    driver().deviceCount(&devices);
    driver().device(&device, number);
    driver().deviceName(name.data(), name.size() - 1, device);
    driver().deviceAttribute(&major, capabilityMajor, device);
    driver().deviceAttribute(&minor, capabilityMinor, device);
    detail = std::string(name.data()) + ", compute capability " + std::to_string(major) + "." +
             std::to_string(minor);
    if (major * 10 + minor < 75) throw std::runtime_error(detail + ": the kernels need 7.5");
    // The context that the CUDA runtime uses too, so the `cuda` engine can run beside this one.
    driver().retainPrimaryContext(&context, device);
    count = devices;
    flags = TRESTLE_DEVICE_GPU | TRESTLE_DEVICE_CONCURRENT;
    lacks = 1U << TRESTLE_F64;
  }

  void* allocate(int64_t bytes) noexcept override {
    const Current current(context);
    Address address = 0;
    return driver().allocate.unchecked(&address, std::max<int64_t>(bytes, 1)) == 0
               ? std::bit_cast<void*>(address)
               : nullptr;
  }
  void release(void* buffer) noexcept override {
    const Current current(context);
    driver().release.unchecked(addressOf({buffer, 0}));
  }
  std::unique_ptr<plugin::Stream> createStream(const TrestleOptions& options) override;

  Handle context = nullptr;
};

class Stream final : public plugin::Stream {
 public:
  Stream(Handle context, const TrestleOptions& options)
      : context(context), deterministic(options.deterministic != 0), queue(context, driver().destroyStream) {
    constexpr unsigned nonBlocking = 1;
    const Current current(context);
    driver().createStream(&queue.handle, nonBlocking);
  }

  void upload(TrestleMemory to, const void* host, int64_t bytes) override {
    const Current current(context);
    driver().upload(addressOf(to), host, bytes, queue.handle);
    synchronize();  // If the host's memory is pinned, the copy has not read it yet.
  }
  void download(void* host, TrestleMemory from, int64_t bytes) override {
    const Current current(context);
    driver().download(host, addressOf(from), bytes, queue.handle);
    synchronize();
  }
  void synchronize() override {
    const Current current(context);
    driver().synchronize(queue.handle);
  }
  std::unique_ptr<plugin::Replay> record(std::span<const TrestleLaunch* const> launches) override;

  /// Kernels with the same text share a module, which is unloaded with the last of them.
  std::shared_ptr<Owned> compile(const std::string& text) {
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    if (const auto found = modules_.find(text); found != modules_.end()) return found->second.lock();
    auto module = std::make_shared<Owned>(context, driver().unloadModule);
    std::array<char, 2048> log{};
    std::array options{5, 6};  // CU_JIT_ERROR_LOG_BUFFER and its size.
    std::array<void*, 2> values{log.data(), std::bit_cast<void*>(log.size() - 1)};
    const int status = driver().loadModule.unchecked(&module->handle, text.c_str(), options.size(),
                                                     options.data(), values.data());
    check(status, (std::string("compiling PTX ") + log.data()).c_str());
    modules_.emplace(text, module);
    return module;
  }

  Handle context;
  bool deterministic;
  Owned queue;

 private:
  std::map<std::string, std::weak_ptr<Owned>> modules_;
};

class Kernel final : public plugin::Kernel {
 public:
  Kernel(Stream& stream, const TrestleCall& call) : stream_(stream) {
    const auto rule = std::ranges::find(rules(), std::string_view(call.op), &Rule::op);
    const Routine routine = rule->write(call, stream.deterministic);
    const Current current(stream.context);
    for (const Step& step : routine.steps) {
      if (step.blocks > INT32_MAX) throw std::runtime_error("the tensor is too large for one launch");
      modules_.push_back(stream.compile(routine.text(step)));
      KernelNode& node = nodes_.emplace_back(
          KernelNode{.grid = {static_cast<unsigned>(step.blocks), static_cast<unsigned>(step.parts), 1},
                     .block = {blockThreads, 1, 1},
                     .arguments = &argument_});
      driver().function(&node.function, modules_.back()->handle, step.name.c_str());
      name += (name.empty() ? "" : "+") + step.name;
    }
    workspaceBytes = routine.workspaceBytes;
    pointers_.resize(routine.workspace + 1);
    argument_ = pointers_.data();
  }
  ~Kernel() override {
    const Current current(stream_.context);
    driver().synchronize.unchecked(stream_.queue.handle);  // Its code may still be running.
  }

  /// Its steps, with the launch's memory as their argument until the next call.
  const std::vector<KernelNode>& bind(const TrestleLaunch& launch) {
    auto next =
        std::transform(launch.inputs, launch.inputs + launch.call->input_count, pointers_.begin(), addressOf);
    next = std::transform(launch.outputs, launch.outputs + launch.call->output_count, next, addressOf);
    *next = addressOf(launch.workspace);
    return nodes_;
  }

  void run(const TrestleLaunch& launch) override {
    const Current current(stream_.context);
    for (const KernelNode& node : bind(launch)) {
      driver().launch(node.function, node.grid[0], node.grid[1], 1, blockThreads, 1, 1, 0,
                      stream_.queue.handle, node.arguments, nullptr);
    }
  }

 private:
  Stream& stream_;
  std::vector<std::shared_ptr<Owned>> modules_;
  std::vector<KernelNode> nodes_;
  std::vector<Address> pointers_;
  void* argument_ = nullptr;
};

/// The launches as a CUDA graph, in which those that do not wait for each other overlap.
class Replay final : public plugin::Replay {
 public:
  Replay(Stream& stream, std::span<const TrestleLaunch* const> launches)
      : stream_(stream), instance_(stream.context, driver().destroyInstance) {
    const Current current(stream.context);
    Owned graph(stream.context, driver().destroyGraph);
    driver().createGraph(&graph.handle, 0);
    std::vector<Handle> lastSteps;
    for (const TrestleLaunch* launch : launches) {
      std::vector<Handle> after;
      for (const int32_t earlier : std::span(launch->after, launch->after_count))
        after.push_back(lastSteps.at(earlier));
      for (const KernelNode& node :
           static_cast<Kernel*>(static_cast<plugin::Kernel*>(launch->kernel))->bind(*launch)) {
        Handle added = nullptr;
        driver().addNode(&added, graph.handle, after.data(), after.size(), &node);
        after = {added};
      }
      lastSteps.push_back(after[0]);
    }
    driver().instantiate(&instance_.handle, graph.handle, 0);
  }

  void run() override {
    const Current current(stream_.context);
    driver().launchGraph(instance_.handle, stream_.queue.handle);
  }

 private:
  Stream& stream_;
  Owned instance_;
};

std::unique_ptr<plugin::Stream> Device::createStream(const TrestleOptions& options) {
  return std::make_unique<Stream>(context, options);
}

std::unique_ptr<plugin::Replay> Stream::record(std::span<const TrestleLaunch* const> launches) {
  return std::make_unique<Replay>(*this, launches);
}

}  // namespace
}  // namespace trestle::ptx

const TrestlePlugin* trestle_plugin() {
  using namespace trestle;
  static const std::vector<TrestleRule> rules = [] {
    std::vector<TrestleRule> all;
    for (const ptx::Rule& rule : ptx::rules())
      all.emplace_back(plugin::rule<ptx::Kernel, ptx::Stream>(rule.op)).claim = rule.claim;
    return all;
  }();
  static const TrestlePlugin table = plugin::table<ptx::Device>("ptx", rules);
  return &table;
}
