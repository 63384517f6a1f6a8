#include "api/c/handles.h"

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "api/nntrainer.h"

namespace trestle::c {
namespace {

struct Table {
  std::mutex mutex;
  std::map<void*, std::shared_ptr<Object>> objects;
  uintptr_t issued = 0;
};

/// Never destroyed: a model that the program leaves behind must not outlive its engine's teardown at exit.
Table& table() {
  static Table& table = *new Table;
  return table;
}

void withdraw(const Object& object) {
  for (const auto& part : object.parts) withdraw(*part);
  const std::scoped_lock lock(table().mutex);
  table().objects.erase(object.handle);
}

thread_local std::string lastError;

int record(int status, const char* message) noexcept {
  try {
    lastError = message;
  } catch (const std::bad_alloc&) {
    lastError.clear();
  }
  return status;
}

}  // namespace

void* publish(std::shared_ptr<Object> object) {
  const std::scoped_lock lock(table().mutex);
  void* handle = object->handle = std::bit_cast<void*>(++table().issued);
  table().objects.emplace(handle, std::move(object));
  return handle;
}

std::shared_ptr<Object> lookUp(void* handle) {
  const std::scoped_lock lock(table().mutex);
  const auto found = table().objects.find(handle);
  return found == table().objects.end() ? nullptr : found->second;
}

void destroy(Object& object) {
  if (object.owner != nullptr)
    throw InputError("it belongs to a model or an optimizer, and will be destroyed with that");
  withdraw(object);
}

char* copyForCaller(const std::string& text) {
  char* copy = strdup(text.c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

int recordFailure() noexcept {
  try {
    throw;
  } catch (const InputError& problem) {
    return record(ML_ERROR_INVALID_PARAMETER, problem.what());
  } catch (const std::bad_alloc&) {
    return record(ML_ERROR_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& problem) {
    return record(ML_ERROR_UNKNOWN, problem.what());
  } catch (...) {
    return record(ML_ERROR_UNKNOWN, "a callback or a plugin threw something that is not a std::exception");
  }
}

}  // namespace trestle::c

const char* ml_train_get_last_error() { return trestle::c::lastError.c_str(); }
