// What stands behind the C interface: its handles, and the edge that no exception crosses.
#pragma once

#include <memory>
#include <string>

#include "api/ml-api-common.h"
#include "graph/error.h"

namespace trestle::c {

/// A handle is a number that is never used again, so one that has been destroyed is always known as such.
struct Object {
  virtual ~Object() = default;

  void* handle = nullptr;
  /// The object that it is destroyed with; null while it is the caller's.
  const Object* owner = nullptr;
  std::vector<std::shared_ptr<Object>> parts;
};

/// Gives the object a handle, and returns that.
void* publish(std::shared_ptr<Object> object);
/// Null if there is none.
std::shared_ptr<Object> lookUp(void* handle);
/// Ends the handles of the object and its parts. Throws if it has an owner.
void destroy(Object& object);

/// T::kind is for the message: "a model".
template <class T>
std::shared_ptr<T> find(void* handle) {
  if (auto object = std::dynamic_pointer_cast<T>(lookUp(handle))) return object;
  if (handle == nullptr) throw InputError("the handle of {} is NULL", T::kind);
  throw InputError("the handle is not that of {}, or it has been destroyed", T::kind);
}

template <class T>
T* nonNull(T* pointer, const char* what) {
  if (pointer == nullptr) throw InputError("'{}' is NULL", what);
  return pointer;
}

/// For the caller to free.
char* copyForCaller(const std::string& text);

/// Keeps the text of the exception that is being handled, and returns its status.
int recordFailure() noexcept;

template <class Action>
int guarded(const Action& action) noexcept {
  try {
    action();
    return ML_ERROR_NONE;
  } catch (...) {
    return recordFailure();
  }
}

}  // namespace trestle::c
