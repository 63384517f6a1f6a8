#include "engine/runtime.h"

namespace trestle {

Stream& Runtime::stream(Context& context) {
  std::unique_ptr<Stream>& stream = shares_[&context].stream;
  if (!stream) stream = context.createStream(options);
  return *stream;
}

std::byte* Runtime::arena(Context& context, int64_t bytes) {
  Memory& arena = shares_[&context].arena;
  if (arena.bytes() < bytes) {
    stream(context).synchronize();
    ++generation_;
    arena = {};  // Released first: both may not fit.
    arena = Memory(context, bytes, "the work of one batch");
  }
  return arena.data();
}

void Runtime::synchronize() {
  for (auto& entry : shares_) {
    if (entry.second.stream) entry.second.stream->synchronize();
  }
}

}  // namespace trestle
