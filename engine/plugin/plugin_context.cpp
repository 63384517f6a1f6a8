// A plugin's table as a Context.
#include "engine/plugin/plugin_context.h"

#include <bit>

#include "engine/plugin/call_view.h"

namespace trestle {
namespace {

std::map<std::string, const void* (*)(), std::less<>>& services() {
  static std::map<std::string, const void* (*)(), std::less<>> tables;
  return tables;
}

const TrestleHost host{sizeof(TrestleHost), TRESTLE_ABI_MAJOR, TRESTLE_ABI_MINOR,
                       [](const char* name) -> const void* {
                         const auto found = services().find(name);
                         return found == services().end() ? nullptr : found->second();
                       }};

/// The executor adds offsets to addresses, but a plugin's buffer may be a handle. So each buffer gets a
/// range of made-up addresses, which are turned back into a buffer and an offset on the way to the plugin.
class AddressSpace {
 public:
  void* add(void* buffer, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const uintptr_t start = next_;
    next_ += (bytes / bufferAlignment + 1) * bufferAlignment;
    buffers_.emplace(start, buffer);
    return std::bit_cast<void*>(start);
  }

  void* remove(void* address) {
    const std::scoped_lock lock(mutex_);
    return buffers_.extract(std::bit_cast<uintptr_t>(address)).mapped();
  }

  TrestleMemory locate(const void* address) const {
    if (address == nullptr) return {};
    const std::scoped_lock lock(mutex_);
    const auto& [start, buffer] = *std::prev(buffers_.upper_bound(std::bit_cast<uintptr_t>(address)));
    return {buffer, static_cast<int64_t>(std::bit_cast<uintptr_t>(address) - start)};
  }

 private:
  mutable std::mutex mutex_;
  std::map<uintptr_t, void*> buffers_;
  uintptr_t next_ = bufferAlignment;
};

class PluginStream final : public Stream {
 public:
  PluginStream(const TrestlePlugin& table, void* device, const AddressSpace& addresses,
               const RunOptions& options)
      : Stream(options), table(table), addresses(addresses), handle(device) {
    const TrestleOptions given{sizeof given, options.threads, options.tf32 ? 1 : 0,
                               options.deterministic ? 1 : 0};
    if (table.create_stream != nullptr) callPlugin(table.create_stream, device, &given, &handle);
  }
  ~PluginStream() override {
    if (table.create_stream != nullptr && table.destroy_stream != nullptr) table.destroy_stream(handle);
  }

  void upload(void* device, const void* from, int64_t bytes) override {
    callPlugin(table.upload, handle, addresses.locate(device), from, bytes);
  }
  void download(void* to, const void* device, int64_t bytes) override {
    callPlugin(table.download, handle, to, addresses.locate(device), bytes);
  }
  void synchronize() override {
    if (table.synchronize != nullptr) callPlugin(table.synchronize, handle);
  }
  std::unique_ptr<Replay> record(std::vector<Launch> launches) override;

  const TrestlePlugin& table;
  const AddressSpace& addresses;
  void* handle;
};

/// A Launch in the plugin's form, with the memory that it points into.
struct BoundLaunch {
  Launch source;
  std::vector<TrestleMemory> memory;
  TrestleLaunch view{};
};

/// A kernel is in one replay at a time, so it keeps that launch bound, and a run looks nothing up. Only in
/// the body of a loop do its addresses move.
class PluginKernel final : public Kernel {
 public:
  PluginKernel(PluginStream& stream, const TrestleRule& rule, const Call& call)
      : stream_(stream), rule_(rule), call_(call) {
    if (rule.create != nullptr) callPlugin(rule.create, stream.handle, call_.get(), &made_);
    workspaceBytes = std::max<int64_t>(made_.workspace_bytes, 0);
    if (made_.name != nullptr) name = made_.name;
  }
  ~PluginKernel() override {
    if (rule_.destroy != nullptr) rule_.destroy(stream_.handle, made_.state);
  }

  const TrestleLaunch* bind(const Launch& launch) { return bind(launch, bound_); }
  void run(const Launch& launch) override {
    const Launch& last = bound_.source;
    const bool moved =
        launch.inputs != last.inputs || launch.outputs != last.outputs || launch.workspace != last.workspace;
    callPlugin(rule_.run, moved ? bind(launch) : &bound_.view);
  }

  void prepare(const Launch& launch) override {
    BoundLaunch once;
    if (rule_.prepare != nullptr) callPlugin(rule_.prepare, bind(launch, once));
  }

 private:
  const TrestleLaunch* bind(const Launch& launch, BoundLaunch& bound) {
    const auto locate = [&](const void* address) { return stream_.addresses.locate(address); };
    auto& [source, memory, view] = bound;
    source = launch;
    memory.clear();
    std::ranges::transform(launch.inputs, std::back_inserter(memory), locate);
    std::ranges::transform(launch.outputs, std::back_inserter(memory), locate);
    view = {sizeof view,
            call_.get(),
            &rule_,
            stream_.handle,
            made_.state,
            memory.data(),
            memory.data() + launch.inputs.size(),
            locate(launch.workspace),
            source.after.data(),
            std::ssize(source.after),
            source.layers.c_str()};
    return &view;
  }

  PluginStream& stream_;
  const TrestleRule& rule_;
  CallView call_;
  TrestleKernel made_{};
  BoundLaunch bound_;
};

class PluginReplay final : public Replay {
 public:
  PluginReplay(PluginStream& stream, const std::vector<Launch>& launches)
      : stream_(stream), serial_(stream.Stream::record(launches)) {
    for (const Launch& launch : launches) {
      auto* kernel = dynamic_cast<PluginKernel*>(launch.kernel);
      if (kernel == nullptr) return;  // A loop, which the executor runs launch by launch.
      launches_.push_back(kernel->bind(launch));
    }
    if (stream.table.record == nullptr || stream.table.replay == nullptr) return;
    try {
      callPlugin(stream.table.record, stream.handle, launches_.data(), std::ssize(launches_), &recorded_);
    } catch (const Error& error) {
      throw Error("[{}] to [{}] could not be recorded: {}", launches.front().layers, launches.back().layers,
                  error.what());
    }
  }
  ~PluginReplay() override {
    if (recorded_ != nullptr && stream_.table.destroy_replay != nullptr)
      stream_.table.destroy_replay(stream_.handle, recorded_);
  }

  void run() override {
    if (recorded_ != nullptr) {
      callPlugin(stream_.table.replay, stream_.handle, recorded_);
    } else {
      serial_->run();
    }
  }
  std::vector<double> profile() override { return serial_->profile(); }

 private:
  PluginStream& stream_;
  std::unique_ptr<Replay> serial_;
  std::vector<const TrestleLaunch*> launches_;
  void* recorded_ = nullptr;
};

std::unique_ptr<Replay> PluginStream::record(std::vector<Launch> launches) {
  return std::make_unique<PluginReplay>(*this, launches);
}

class PluginContext final : public Context {
 public:
  PluginContext(const TrestlePlugin& table, const std::vector<TrestleRule>& rules, int number)
      : table_(table) {
    device_.size = sizeof device_;
    callPlugin(table.open, &host, number, &device_);
    device_.detail[sizeof device_.detail - 1] = '\0';
    rules_ = readRules(device_.rules, device_.rule_count, table.rule_size);
    rules_.insert(rules_.end(), rules.begin(), rules.end());
    if (rules_.empty()) throw Error("it has no rules");
    for (const TrestleRule& rule : rules_) {
      const auto claim = [this, &rule](Call& call) {
        if (rule.claim == nullptr) return true;
        CallView view(call);
        if (rule.claim(device_.state, view.get()) == 0) return false;
        call = CallView::callOf(*view.get());
        return true;
      };
      const auto create = [&rule](const Call& call, Stream& stream) {
        return std::make_unique<PluginKernel>(dynamic_cast<PluginStream&>(stream), rule, call);
      };
      factory.add(rule.op, {claim, create, (rule.flags & TRESTLE_TAKES_EPILOGUES) != 0,
                            (rule.flags & TRESTLE_ANY_OUTPUT_LAYOUT) != 0});
    }
  }

  std::string detail() const override { return device_.detail; }
  int deviceCount() const override {
    return static_cast<int>(std::clamp<int64_t>(device_.count, 1, mostDevices));
  }
  bool isHost() const override { return false; }
  bool isGpu() const override { return (device_.flags & TRESTLE_DEVICE_GPU) != 0; }
  bool isConcurrent() const override { return (device_.flags & TRESTLE_DEVICE_CONCURRENT) != 0; }
  bool hasDerivedPrimitives() const override { return false; }
  bool stores(DType dtype) const override {
    return ((device_.lacks >> static_cast<unsigned>(dtype)) & 1U) == 0;
  }

  void* allocate(int64_t bytes) override {
    void* buffer = table_.allocate(device_.state, bytes);
    return buffer == nullptr ? nullptr : addresses_.add(buffer, bytes);
  }
  void release(void* memory) noexcept override { table_.release(device_.state, addresses_.remove(memory)); }
  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return std::make_unique<PluginStream>(table_, device_.state, addresses_, options);
  }

 private:
  TrestlePlugin table_;
  std::vector<TrestleRule> rules_;
  TrestleDevice device_{};
  AddressSpace addresses_;
};

}  // namespace

std::vector<TrestleRule> readRules(const TrestleRule* first, size_t count, size_t size) {
  std::vector<TrestleRule> rules;
  for (size_t i = 0; first != nullptr && i < count; ++i) {
    rules.push_back(resized<TrestleRule>(reinterpret_cast<const char*>(first) + i * size, size));
    if (rules.back().op == nullptr || rules.back().run == nullptr)
      throw Error("its rule {} needs 'op' and 'run'", i);
  }
  return rules;
}

std::unique_ptr<Context> openPluginContext(const TrestlePlugin& table, const std::vector<TrestleRule>& rules,
                                           int number) {
  return std::make_unique<PluginContext>(table, rules, number);
}

bool addPluginService(const std::string& name, const void* (*table)()) {
  return services().emplace(name, table).second;
}

}  // namespace trestle
