#pragma once

#include <utility>

namespace trestle {

/// This thread's T. Unlike a plain thread_local it still works in the destructors of static objects, which
/// run after the thread's own: there it is made afresh, and lasts until the process ends. Give each use a T
/// of its own.
template <class T>
T& perThread() {
  thread_local T* value = nullptr;
  thread_local bool hasOwner = false;
  if (value != nullptr) return *value;
  if (!std::exchange(hasOwner, true)) {
    thread_local const struct Owner {
      ~Owner() { delete std::exchange(value, nullptr); }
    } owner;
  }
  value = new T();
  return *value;
}

}  // namespace trestle
