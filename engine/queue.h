// The order of eager work.
#pragma once

#include "engine/context.h"

namespace trestle {

/// The stream that eager work on an engine goes to. All threads share a device's, so that a tensor can pass
/// from one to another. The host finishes each job before it returns, so there each thread has its own.
class Queue {
 public:
  static const std::shared_ptr<Queue>& of(Context& context);
  Queue(Context& context, const RunOptions& options)
      : context(context), stream(context.createStream(options)) {}

  void synchronize();
  /// The same for a destructor: an error is left for the next call to report.
  void drain() noexcept;
  /// Waits, and throws instead if `check` does.
  void download(void* host, const void* device, int64_t bytes);

  Context& context;
  /// To be held while the stream is used.
  std::recursive_mutex mutex;
  const std::unique_ptr<Stream> stream;
  /// If set, it throws for bad input that the device has met since the last call. The mutex guards it.
  std::function<void()> check;
};

/// For all eager work. Throws once any has been done, because kernels are made for these options.
void setRunOptions(const RunOptions& options);
/// Waits for the eager work on an engine. Reading values does so by itself. Both throw for an index that was
/// out of range.
void synchronize(const std::string& engine);

}  // namespace trestle
