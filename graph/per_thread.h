#pragma once

#include <utility>

namespace trestle {

/// This thread's T. Unlike a plain thread_local it still works in destructors that run after its own, those
/// of static objects included: there it is made afresh. Give each use a T of its own.
template <class T>
T& perThread() {
  thread_local T* value = nullptr;
  thread_local bool hasOwner = false;
  if (value != nullptr) return *value;
  struct Owner {
    ~Owner() { delete std::exchange(value, nullptr); }
  };
  if (!std::exchange(hasOwner, true)) {
    thread_local const Owner first;
  } else {
    thread_local const Owner late;
  }
  value = new T();
  return *value;
}

}  // namespace trestle
