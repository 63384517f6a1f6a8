// A model and its parts behind C handles.
#pragma once

#include <cstdarg>

#include "api/c/handles.h"
#include "api/model.h"
#include "api/nntrainer.h"

namespace trestle::c {

template <class T>
struct Handle final : Object {
  static const char* const kind;

  explicit Handle(std::shared_ptr<T> value) : value(std::move(value)) {}

  std::shared_ptr<T> value;
};

/// A source for each mode, and the pointer that its generator gets.
struct Sources {
  std::array<std::shared_ptr<Dataset>, 3> datasets;
  std::array<std::shared_ptr<void*>, 3> userData;
};

template <>
inline const char* const Handle<Model>::kind = "a model";
template <>
inline const char* const Handle<Layer>::kind = "a layer";
template <>
inline const char* const Handle<Optimizer>::kind = "an optimizer";
template <>
inline const char* const Handle<LearningRateScheduler>::kind = "a scheduler";
template <>
inline const char* const Handle<Sources>::kind = "a data set";

template <class T>
std::shared_ptr<T> valueOf(void* handle) {
  return find<Handle<T>>(handle)->value;
}

/// Sets `*handle` to a new one for what `make` returns, or to null if that fails.
template <class T, class Make>
int create(void** handle, const Make& make) {
  return guarded([&] {
    *nonNull(handle, "handle") = nullptr;
    *handle = publish(std::make_shared<Handle<T>>(make()));
  });
}

template <class T>
int destroyHandle(void* handle) {
  return guarded([&] { destroy(*find<Handle<T>>(handle)); });
}

/// Calls `attach` with both values, and then makes the one a part of the other. Unless it is a layer, it
/// takes the place of the part of its kind.
template <class Owner, class Part, class Attach>
int adopt(void* ownerHandle, void* partHandle, const Attach& attach) {
  return guarded([&] {
    const auto owner = find<Handle<Owner>>(ownerHandle);
    const auto part = find<Handle<Part>>(partHandle);
    if (part->owner != nullptr) throw InputError("{} can be added only once", Handle<Part>::kind);
    attach(*owner->value, part->value);
    std::erase_if(owner->parts, [](const std::shared_ptr<Object>& old) {
      const bool replaced = !std::is_same_v<Part, Layer> && dynamic_cast<Handle<Part>*>(old.get()) != nullptr;
      if (replaced) old->owner = nullptr;
      return replaced;
    });
    owner->parts.push_back(part);
    part->owner = owner.get();
  });
}

/// The strings up to the NULL.
std::vector<std::string> settingsOf(va_list list);
DatasetMode modeOf(ml_train_dataset_mode_e mode);

}  // namespace trestle::c

/// The body of a variadic function. `statement` can use `list`, the arguments after `last`.
#define TRESTLE_WITH_LIST(last, statement)                    \
  va_list list;                                               \
  va_start(list, last);                                       \
  const int status = trestle::c::guarded([&] { statement; }); \
  va_end(list);                                               \
  return status
