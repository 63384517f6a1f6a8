#include "engine/executable.h"

#include "engine/pool.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/recent.h"

namespace trestle {

Executable::Executable(std::shared_ptr<Queue> queue, const Program& program)
    : queue_(std::move(queue)), schedule_(makeSchedules(program).step) {
  Context& context = queue_->context;
  for (Task& task : schedule_.tasks) {
    if (task.context != &context)
      throw InputError("this runs on '{}' and cannot also use '{}'", context.name, task.context->name);
    kernels_.push_back(createKernel(schedule_, task, *queue_->stream));
  }

  std::map<int, size_t> bases;
  size_t count = 0;
  for (const int buffer : schedule_.inputs) bases[buffer] = count++;
  for (const Update& update : program.updates) {
    const auto buffer = std::ranges::find(schedule_.buffers, update.variable, &Buffer::variable);
    bases[static_cast<int>(buffer - schedule_.buffers.begin())] = count++;
  }
  for (const int buffer : schedule_.outputs) {
    bases[buffer] = count++;
    schedule_.buffers[buffer].isInput = true;  // Which keeps it out of the arena.
  }
  const ArenaLayout layout = packArenas(schedule_);
  temporaryBytes_ = layout.sizes.empty() ? 0 : layout.sizes.at(&context);
  const auto bind = [&](void*& pointer, Place place) {
    const Buffer& buffer = schedule_.buffers[place.buffer];
    if (buffer.isTemporary()) {
      bindings_.push_back({&pointer, count, layout.offsets[place.buffer] + place.offset});
    } else if (bases.contains(place.buffer)) {
      bindings_.push_back({&pointer, bases[place.buffer], place.offset});
    } else {
      throw InputError("{} belongs to a model; read it with getWeight", buffer.variable->name);
    }
  };

  const bool overlaps = context.isConcurrent() && kernels_.size() > 1;
  const auto dependencies =
      overlaps ? findDependencies(schedule_, layout) : std::vector<std::vector<int>>(kernels_.size());
  launches_.resize(kernels_.size());
  for (size_t number = 0; number < kernels_.size(); ++number) {
    const Task& task = schedule_.tasks[number];
    const bool hasWorkspace = kernels_[number]->workspaceBytes > 0;
    Launch& launch = launches_[number];
    launch = {.kernel = kernels_[number].get(),
              .inputs = std::vector<void*>(task.inputs.size()),
              .outputs = std::vector<void*>(task.outputs.size() - (hasWorkspace ? 1 : 0)),
              .after = dependencies[number],
              .layers = join(task.layers)};
    for (size_t i = 0; i < launch.inputs.size(); ++i) bind(launch.inputs[i], task.inputs[i]);
    for (size_t i = 0; i < launch.outputs.size(); ++i) bind(launch.outputs[i], task.outputs[i]);
    if (hasWorkspace) bind(launch.workspace, task.outputs.back());
  }
}

Executable::~Executable() {
  const std::scoped_lock lock(queue_->mutex);
  queue_->drain();  // Queued runs still use the kernels.
  recordings_.clear();
  kernels_.clear();
}

void Executable::run(std::span<std::byte* const> addresses) {
  const Pooled temporaries(queue_->context, temporaryBytes_);
  for (const Binding& binding : bindings_)
    *binding.pointer =
        (binding.base < addresses.size() ? addresses[binding.base] : temporaries.data()) + binding.offset;
  for (size_t i = 0; !prepared_ && i < launches_.size(); ++i) kernels_[i]->prepare(launches_[i]);
  prepared_ = true;
  if (Replay* replay = replayFor(addresses, temporaries.data())) {
    replay->run();
  } else {
    queue_->stream->run(launches_);
  }
}

// In a loop the pool soon hands out the same blocks again, and then a device can replay the launches as one.
// Only a stream with a native queue is asked: a plugin's kernel can be in just one replay at a time.
Replay* Executable::replayFor(std::span<std::byte* const> addresses, std::byte* temporaries) {
  constexpr size_t fewestLaunches = 4;
  constexpr size_t mostRecordings = 8;
  if (launches_.size() < fewestLaunches || queue_->stream->native() == nullptr) return nullptr;
  std::vector<std::byte*> all(addresses.begin(), addresses.end());
  all.push_back(temporaries);
  if (!bringToFront(recordings_, mostRecordings,
                    [&](const Recording& one) { return one.addresses == all; })) {
    recordings_.push_front({std::move(all), nullptr});
    return nullptr;
  }
  std::unique_ptr<Replay>& replay = recordings_.front().replay;
  if (!replay) replay = queue_->stream->record(launches_);
  return replay.get();
}

}  // namespace trestle
