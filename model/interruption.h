// Ending a long evaluation or prediction early. Training has TrainCallbacks::stop instead.
#pragma once

#include <functional>

namespace trestle {

/// While it lives, this thread's passes over data call `check` before each batch. That ends one by throwing.
class Interruptible {
 public:
  explicit Interruptible(std::function<void()> check);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  static void check();

 private:
  std::function<void()> check_;
  const Interruptible* outer_;
};

}  // namespace trestle
