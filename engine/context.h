// What a device supplies: memory, copies, and a factory of kernels.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/call.h"

namespace trestle {

struct RunOptions {
  /// For engines on the host's processor; 0 means every core that this process may use.
  int threads = 0;
  /// Products of f32 operands may round them to TensorFloat-32.
  bool tf32 = false;
  /// The same inputs must give the same bits, from one process to the next.
  bool deterministic = false;
  /// For testing kernels: buffers are poisoned before each run, and the bytes between them checked after it.
  bool guarded = false;
};

class Kernel;

/// A kernel and its addresses, fixed until the plan is bound again.
struct Launch {
  Kernel* kernel = nullptr;
  std::vector<void*> inputs;
  /// A map or loop that updates a variable may get one address as an input and as an output, with equal
  /// strides, so it must load all of an element's inputs before it stores any of its outputs.
  std::vector<void*> outputs;
  /// Kernel::workspaceBytes of scratch memory. It holds garbage at the start of each run.
  void* workspace = nullptr;
  /// On a concurrent context: the earlier launches of the same replay that this one must wait for.
  std::vector<int> after;
  /// The layers that it came from, for messages.
  std::string layers;
};

/// Runs its kernel, naming the layers if that fails.
void start(const Launch& launch);

class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  /// Called before the first run and whenever a steady input has changed: the place to pack weights.
  /// Only the steady inputs hold values.
  virtual void prepare(const Launch& /*launch*/) {}
  /// Queues the work on the kernel's stream. It should allocate nothing and not wait for the device.
  virtual void run(const Launch& launch) = 0;

  /// For profiles; the op's name if left empty.
  std::string name;
  int64_t workspaceBytes = 0;
};

/// A fixed run of launches on one stream.
class Replay {
 public:
  Replay() = default;
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  virtual ~Replay() = default;

  virtual void run() = 0;
  /// Runs once, one launch at a time, and returns the seconds that each took.
  virtual std::vector<double> profile() = 0;
};

/// A queue of work on a device, with the library handles it needs. It belongs to one running model,
/// outlives its kernels, and is used by one thread at a time. The defaults suit the host's own memory.
class Stream {
 public:
  explicit Stream(const RunOptions& options) : options(options) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// Takes effect in queue order, and need not wait; `host` may be reused as soon as this returns.
  virtual void upload(void* device, const void* host, int64_t bytes);
  /// Waits for the queue.
  virtual void download(void* host, const void* device, int64_t bytes);
  virtual void synchronize() {}
  /// Must not run the launches. The default replays them one by one.
  virtual std::unique_ptr<Replay> record(std::vector<Launch> launches);
  /// Queues launches that were not recorded.
  virtual void run(const std::vector<Launch>& launches);

  // For code that runs kernels of its own, as the parallel primitives do.
  /// The device's name for this queue: a cudaStream_t on `cuda`. Null if it has none to give.
  virtual void* native() { return nullptr; }
  /// On the host: how many workers a job of about this many processor cycles is worth.
  virtual int workersFor(double /*cycles*/) const { return 1; }
  /// On the host: calls `call` once for each worker, and waits. It must not throw.
  virtual void parallel(int workers, void (*call)(const void* action, int worker), const void* action);

  const RunOptions options;
};

/// How a context runs one op.
struct KernelRule {
  /// Returns false to decline: the op's definition then runs in its place, or a group's ops one by one.
  /// Otherwise it may call Operand::require on operands, and the planner adds the copies that takes.
  /// It is asked more than once, and only for a group may the answer depend on strides; a group's
  /// operands cannot be changed. If null, every call is taken as it comes.
  std::function<bool(Call& call)> claim;
  /// Gets a call that `claim` accepted, with the layouts it asked for, and a stream of the same context.
  std::function<std::unique_ptr<Kernel>(const Call& call, Stream& stream)> create;
  /// Offer this op together with the maps that follow it, one more at a time; see Call::epilogue.
  bool epilogues = false;
  /// The layouts that `claim` asks of outputs are only preferences: any gapless one will do if it saves a
  /// copy.
  bool anyOutputLayout = false;
};

class KernelFactory {
 public:
  /// Replaces any rule that the op had. Plans made earlier keep their kernels.
  void add(std::string_view op, KernelRule rule);
  void add(const Op& op, KernelRule rule) { add(op.name, std::move(rule)); }
  bool has(const Op& op) const { return find(&op) != nullptr; }
  bool claim(Call& call) const;
  bool takesAnyOutputLayout(const Op* op) const;
  std::unique_ptr<Kernel> create(const Call& call, Stream& stream) const;

 private:
  std::shared_ptr<const KernelRule> find(const Op* op) const;

  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const KernelRule>, std::less<>> rules_;
};

/// One device. There is a single instance per name, shared by all threads. The defaults suit the host.
/// To run every model, its factory needs rules for the core ops: map, reduce, matmul, gather, scatter_add.
/// A map's kernel must take any strides, because the planner's own copies are maps.
class Context {
 public:
  Context() = default;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  /// The device, in a few words.
  virtual std::string detail() const = 0;
  /// At bufferAlignment. Returns null if there is not enough memory.
  virtual void* allocate(int64_t bytes);
  virtual void release(void* memory) noexcept;
  virtual std::unique_ptr<Stream> createStream(const RunOptions& options);

  /// Whether its memory is the host's and its streams finish their work before they return.
  virtual bool isHost() const { return true; }
  /// Whether a replay can overlap launches that do not depend on each other.
  virtual bool isConcurrent() const { return false; }
  /// Whether `gpu` and `auto` may mean this device, if its engine was registered as one for GPUs.
  virtual bool isGpu() const { return !isHost(); }
  /// It is never asked for a kernel on a dtype that it does not store.
  virtual bool stores(DType /*dtype*/) const { return true; }
  /// Without them, it gets their definitions.
  virtual bool hasDerivedPrimitives() const { return true; }
  /// How many devices its engine has, up to mostDevices.
  virtual int deviceCount() const { return 1; }
  static constexpr int mostDevices = 1024;

  /// The name it is registered under.
  std::string name;
  KernelFactory factory;
};

/// Context::allocate, except that it does not let the host promise more than it has.
std::byte* tryToAllocate(Context& context, int64_t bytes);

/// Memory of a context, released with this object.
class Memory {
 public:
  Memory() = default;
  /// Throws Error, saying how much was asked for and for what `purpose`, if there is not enough.
  Memory(Context& context, int64_t bytes, std::string_view purpose);

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  struct Release {
    Context* context;
    void operator()(std::byte* data) const { context->release(data); }
  };
  std::unique_ptr<std::byte, Release> data_;
  int64_t bytes_ = 0;
};

}  // namespace trestle
