#include "engine/plan.h"

#include <chrono>
#include <set>

#include "engine/host_collective.h"
#include "engine/ranks.h"
#include "engine/stored.h"
#include "engine/variable.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr int64_t guardBytes = 256;
/// All ones: a NaN in every float type, so an element that was never written shows.
constexpr std::byte poisonByte{0xff};

struct Endpoint {
  Stream& stream;
  bool isHost;
  std::byte* address;
};

class Transfer final : public Replay {
 public:
  Transfer(Endpoint from, Endpoint to, int64_t bytes)
      : from_(from), to_(to), bytes_(bytes), staging_(from.isHost || to.isHost ? 0 : bytes) {}

  void run() override {
    std::byte* const device = to_.isHost ? to_.address : staging_.data();
    std::byte* const host = from_.isHost ? from_.address : device;
    if (!from_.isHost) from_.stream.download(host, from_.address, bytes_);
    if (host != to_.address) to_.stream.upload(to_.address, host, bytes_);
  }

  std::vector<double> profile() override {
    const auto began = std::chrono::steady_clock::now();
    run();
    to_.stream.synchronize();
    return {std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count()};
  }

 private:
  Endpoint from_;
  Endpoint to_;
  int64_t bytes_;
  std::vector<std::byte> staging_;
};

void checkSize(std::string_view what, size_t number, size_t given, int64_t expected) {
  if (std::cmp_not_equal(given, expected))
    throw InputError("{} {} has {} bytes, not {}", what, number, expected, given);
}

}  // namespace

Plan::Plan(Runtime& runtime, const Program& program) : Plan(runtime, makeSchedules(program)) {
  for (const auto& variable : storedVariables(program)) stored_.emplace_back(variable, variable->version);
}

Plan::Plan(Runtime& runtime, Schedules schedules) : Plan(runtime, std::move(schedules.step)) {
  if (schedules.prologue.tasks.empty()) return;
  prologue_.reset(new Plan(runtime, std::move(schedules.prologue)));
  // What it derives changes only with what it is derived from, though other plans may write it again.
  const std::set derived(prologue_->written_.begin(), prologue_->written_.end());
  std::erase_if(watched_, [&](Variable* variable) { return derived.contains(variable); });
  watched_.insert(watched_.end(), prologue_->watched_.begin(), prologue_->watched_.end());
}

Plan::Plan(Runtime& runtime, Schedule schedule) : runtime_(runtime), schedule_(std::move(schedule)) {
  for (Task& task : schedule_.tasks) {
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      Variable* variable = schedule_.buffers[task.inputs[i].buffer].variable.get();
      if (variable != nullptr && task.call.inputs[i].steady) watched_.push_back(variable);
    }
    for (const Place& place : task.outputs) {
      if (const auto& variable = schedule_.buffers[place.buffer].variable) written_.push_back(variable.get());
    }
    std::unique_ptr<Kernel>& kernel = kernels_.emplace_back();
    if (task.call.op == &transferOp || runsOnHost(task.call)) continue;
    try {
      kernel = createKernel(schedule_, task, runtime.stream(*task.context));
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      throw Error("[{}] the engine '{}' could not make a kernel for {}: {}", join(task.layers),
                  task.context->name, task.call.op->name, error.what());
    }
  }
  fed_.resize(schedule_.inputs.size());
  for (const int id : schedule_.inputs) {
    int64_t& bytes = inputBytes_[schedule_.buffers[id].context];
    inputOffsets_[id] = std::exchange(bytes, bytes + aligned(schedule_.buffers[id].bytes));
  }
  layout_ = packArenas(schedule_, runtime.options.guarded ? guardBytes : 0);
}

Plan::~Plan() {
  try {
    runtime_.synchronize();          // Queued runs still use the kernels and inputs.
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call on that stream reports it.
  }
}

std::byte* Plan::address(Place place) {
  const Buffer& buffer = schedule_.buffers[place.buffer];
  Context& context = *buffer.context;
  if (buffer.variable) return buffer.variable->address(runtime_.stream(context)) + place.offset;
  if (buffer.isInput)
    return inputs_.try_emplace(&context, context, inputBytes_.at(&context), "a batch").first->second.data() +
           inputOffsets_.at(place.buffer) + place.offset;
  return runtime_.arena(context, layout_.sizes.at(&context)) + layout_.offsets[place.buffer] + place.offset;
}

Launch Plan::launchOf(int task) {
  Launch launch{.kernel = kernels_[task].get(), .layers = join(schedule_.tasks[task].layers)};
  for (const Place& place : schedule_.tasks[task].inputs) launch.inputs.push_back(address(place));
  for (const Place& place : schedule_.tasks[task].outputs) launch.outputs.push_back(address(place));
  if (launch.kernel->workspaceBytes > 0) {
    launch.workspace = launch.outputs.back();
    launch.outputs.pop_back();
  }
  return launch;
}

std::unique_ptr<Replay> Plan::record(int first, int count,
                                     const std::vector<std::vector<int>>& dependencies) {
  const Task& task = schedule_.tasks[first];
  if (task.call.op == &transferOp) {
    const auto endpoint = [&](Place place) {
      Context& context = *schedule_.buffers[place.buffer].context;
      return Endpoint{runtime_.stream(context), context.isHost(), address(place)};
    };
    return std::make_unique<Transfer>(endpoint(task.inputs[0]), endpoint(task.outputs[0]),
                                      task.call.outputs[0].bytes());
  }
  if (task.call.op == &awaitOp) {
    const auto started = std::ranges::find_if(segments_, [&](const Segment& segment) {
      const Task& other = schedule_.tasks[segment.first];
      return runsOnHost(other.call) && other.outputs == task.outputs;
    });
    return dynamic_cast<HostCollective&>(*started->replay).ending();
  }
  if (runsOnHost(task.call)) {
    return std::make_unique<HostCollective>(task.call, *task.context, runtime_.stream(*task.context),
                                            address(task.inputs[0]), address(task.outputs[0]));
  }
  std::vector<Launch> launches;
  for (int number = first; number < first + count; ++number) {
    Launch& launch = launches.emplace_back(launchOf(number));
    if (dependencies.empty()) continue;
    for (const int earlier : dependencies[number]) {
      if (earlier >= first) launch.after.push_back(earlier - first);
    }
  }
  return runtime_.stream(*task.context).record(std::move(launches));
}

void Plan::bind() {
  runtime_.synchronize();
  segments_.clear();
  bool concurrent = false;
  for (const auto& [context, bytes] : layout_.sizes) runtime_.arena(*context, bytes);
  for (const Task& task : schedule_.tasks) concurrent = concurrent || task.context->isConcurrent();
  const auto dependencies =
      concurrent ? findDependencies(schedule_, layout_) : std::vector<std::vector<int>>{};
  const auto continues = [&](int task) {
    return task < std::ssize(kernels_) && kernels_[task - 1] && kernels_[task] &&
           schedule_.tasks[task - 1].context == schedule_.tasks[task].context;
  };
  for (int first = 0, count = 1; first < std::ssize(kernels_); first += count) {
    for (count = 1; continues(first + count);) ++count;
    segments_.push_back({first, count, nullptr});
  }
  for (Segment& segment : segments_) segment.replay = record(segment.first, segment.count, dependencies);
  boundGeneration_ = runtime_.generation();
}

uint64_t Plan::variablesStamp() const {
  uint64_t stamp = 1;
  for (const Variable* variable : watched_) stamp += variable->version;
  return stamp;
}

bool Plan::isOutdated() const {
  return std::ranges::any_of(stored_, [](const auto& entry) { return entry.first->version != entry.second; });
}

template <class Action>
void Plan::execute(const Action& action) {
  if (std::find(fed_.begin(), fed_.end(), false) != fed_.end())
    throw InputError("a plan needs all its inputs before it runs");
  if (isOutdated()) throw Error("a plan must be made again once a stored weight that it reads has changed");
  const bool stale = preparedStamp_ != variablesStamp();
  if (stale && prologue_) prologue_->run();
  for (int task = 0; stale && task < std::ssize(kernels_); ++task) {
    if (!kernels_[task]) continue;
    const Launch launch = launchOf(task);
    try {
      kernels_[task]->prepare(launch);
    } catch (const std::exception& error) {
      throw Error("[{}] {} could not be prepared: {}", launch.layers, kernels_[task]->name, error.what());
    }
  }
  // Ranks meet first: one that is missing or has another plan is then an error and not a hang. And a device's
  // collectives may have to be recorded by all ranks at once.
  const bool moved = boundGeneration_ != runtime_.generation();
  if (isShared() ? Ranks::world().any(signature_, moved) : moved) bind();
  if (runtime_.options.guarded) poison();
  for (Segment& segment : segments_) action(segment);
  if (runtime_.options.guarded) checkGuards();
  for (Variable* variable : written_) ++variable->version;
  // What the plan derives from variables that it writes, it has just updated too.
  preparedStamp_ = variablesStamp();
}

void Plan::run() {
  execute([](Segment& segment) { segment.replay->run(); });
}

std::vector<Plan::Timing> Plan::profile() {
  std::vector<Timing> timings;
  execute([&](Segment& segment) {
    for (const double seconds : segment.replay->profile()) {
      const Task& task = schedule_.tasks[timings.size()];
      const Kernel* kernel = kernels_[timings.size()].get();
      timings.push_back({kernel != nullptr ? kernel->name : std::string(task.call.op->name),
                         task.context->name, join(task.layers), seconds});
    }
  });
  return timings;
}

void Plan::feed(size_t input, std::span<const std::byte> values) {
  const int id = schedule_.inputs.at(input);
  const Buffer& buffer = schedule_.buffers[id];
  checkSize("input", input, values.size(), buffer.bytes);
  std::byte* device = address({id});
  if (buffer.bytes > 0) runtime_.stream(*buffer.context).upload(device, values.data(), buffer.bytes);
  fed_[input] = true;
}

void Plan::feed(std::span<const std::span<const std::byte>> values) {
  constexpr int64_t small = int64_t{512} << 10;
  const auto only = inputBytes_.begin();
  if (inputBytes_.size() != 1 || only->first->isHost() || only->second > small || only->second == 0 ||
      values.size() != fed_.size()) {
    for (size_t i = 0; i < values.size(); ++i) feed(i, values[i]);
    return;
  }
  staging_.resize(only->second);
  for (size_t i = 0; i < values.size(); ++i) {
    const int id = schedule_.inputs[i];
    checkSize("input", i, values[i].size(), schedule_.buffers[id].bytes);
    std::ranges::copy(values[i], staging_.begin() + inputOffsets_.at(id));
    fed_[i] = true;
  }
  runtime_.stream(*only->first).upload(address({schedule_.inputs[0]}), staging_.data(), only->second);
}

void Plan::fetch(size_t output, std::span<std::byte> values) {
  const int id = schedule_.outputs.at(output);
  const Buffer& buffer = schedule_.buffers[id];
  checkSize("output", output, values.size(), buffer.bytes);
  if (buffer.bytes > 0) runtime_.stream(*buffer.context).download(values.data(), address({id}), buffer.bytes);
}

int64_t Plan::memoryBytes() const {
  std::map<const Variable*, int64_t> variables;
  int64_t total = 0;
  for (const Plan* plan = this; plan != nullptr; plan = plan->prologue_.get()) {
    for (const Buffer& buffer : plan->schedule_.buffers) {
      if (buffer.isInput || (buffer.variable && variables.emplace(buffer.variable.get(), 0).second))
        total += buffer.bytes;
    }
  }
  for (const auto& entry : layout_.sizes) total += entry.second;
  return total;
}

void Plan::poison() {
  for (const auto& [context, bytes] : layout_.sizes) {
    runtime_.stream(*context).upload(runtime_.arena(*context, bytes), std::vector(bytes, poisonByte).data(),
                                     bytes);
  }
}

void Plan::checkGuards() {
  std::map<Context*, std::vector<std::byte>> arenas;
  for (const auto& [context, bytes] : layout_.sizes) {
    arenas[context].resize(bytes);
    runtime_.stream(*context).download(arenas[context].data(), runtime_.arena(*context, bytes), bytes);
  }
  for (const Task& task : schedule_.tasks) {
    for (const Place& place : task.outputs) {
      if (layout_.offsets[place.buffer] < 0) continue;
      const std::byte* start = arenas[task.context].data() + layout_.offsets[place.buffer];
      const auto intact = [](const std::byte* guard) {
        return std::count(guard, guard + guardBytes, poisonByte) == guardBytes;
      };
      const bool before = intact(start - guardBytes);
      if (!before || !intact(start + schedule_.buffers[place.buffer].bytes)) {
        throw Error("[{}] bytes {} an output or the workspace were overwritten in {}", join(task.layers),
                    before ? "after" : "before", toString(task.call));
      }
    }
  }
}

}  // namespace trestle
