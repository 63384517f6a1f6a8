#include "engine/queue.h"

#include "engine/engine.h"
#include "graph/error.h"
#include "graph/per_thread.h"

namespace trestle {
namespace {

using Queues = std::map<Context*, std::shared_ptr<Queue>>;

struct Shared {
  std::mutex mutex;
  RunOptions options;
  bool begun = false;
  Queues devices;
};

/// Never destroyed: a device's runtime may have gone by then.
Shared& shared() {
  static Shared& all = *new Shared;
  return all;
}

}  // namespace

const std::shared_ptr<Queue>& Queue::of(Context& context) {
  std::shared_ptr<Queue>& queue = perThread<Queues>()[&context];
  if (queue) return queue;
  const std::scoped_lock lock(shared().mutex);
  shared().begun = true;
  std::shared_ptr<Queue>& source = context.isHost() ? queue : shared().devices[&context];
  if (!source) source = std::make_shared<Queue>(context, shared().options);
  return queue = source;
}

void Queue::synchronize() {
  const std::scoped_lock lock(mutex);
  stream->synchronize();
}

void Queue::download(void* host, const void* device, int64_t bytes) {
  const std::scoped_lock lock(mutex);
  if (check) check();
  if (bytes > 0) stream->download(host, device, bytes);
}

void Queue::drain() noexcept {
  try {
    synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

void setRunOptions(const RunOptions& options) {
  const std::scoped_lock lock(shared().mutex);
  if (shared().begun)
    throw InputError("setRunOptions must come before the first op on a tensor that has values");
  shared().options = options;
}

void synchronize(const std::string& engine) {
  Queue& queue = *Queue::of(Engine::Global().getRegisteredContext(engine));
  const std::scoped_lock lock(queue.mutex);
  if (queue.check) queue.check();
  queue.synchronize();
}

}  // namespace trestle
