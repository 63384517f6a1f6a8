#pragma once

#include <map>

#include "engine/context.h"

namespace trestle {

/// What one running model owns on each context it uses: a stream, and an arena that its plans share.
/// One thread uses it at a time, and it must outlive its plans.
class Runtime {
 public:
  explicit Runtime(const RunOptions& options = {}) : options(options) {}

  Stream& stream(Context& context);
  /// Grows to at least `bytes`, which moves it and loses what it held.
  std::byte* arena(Context& context, int64_t bytes);
  /// Changes whenever an arena moves.
  uint64_t generation() const { return generation_; }
  void synchronize();

  const RunOptions options;

 private:
  struct Share {
    Memory arena;
    std::unique_ptr<Stream> stream;
  };
  std::map<Context*, Share> shares_;
  uint64_t generation_ = 1;
};

}  // namespace trestle
