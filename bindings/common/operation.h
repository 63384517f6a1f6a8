// The library as a table of operations on Values. Each language publishes the table under its own
// conventions.
#pragma once

#include "bindings/common/value.h"

namespace trestle::bindings {

/// Called between the steps of long work. It throws if the language wants that to stop.
using Poll = std::function<void()>;

/// A message of the library, which names the command's flags, with the options of the bindings instead.
std::string withOwnOptions(std::string message);

struct Operation;

class Arguments {
 public:
  Arguments(List& values, const Poll& poll) : poll(poll), values_(values) {}

  /// Nothing if it was left out. A KindError names the parameter that was read last.
  const Value& operator[](size_t number) const { return values_[last_ = number]; }
  bool has(size_t number) const { return !values_[number].isNothing(); }

  // With the value for an argument that was left out.
  bool flag(size_t number, bool usual = false) const { return has(number) ? (*this)[number].flag() : usual; }
  int64_t integer(size_t number, int64_t usual) const {
    return has(number) ? (*this)[number].integer() : usual;
  }
  double real(size_t number, double usual) const { return has(number) ? (*this)[number].real() : usual; }
  /// Empty if it was left out.
  Callback callback(size_t number) const;
  /// Converts the argument in its place, so the reference lasts as long as the call.
  const Tensor& tensor(size_t number) const;

  /// Waits until no other thread uses the object, and keeps others out until the call ends.
  template <class T>
  T& object(size_t number) const {
    T* object = dynamic_cast<T*>(&lock(number));
    if (!object) (*this)[number].refuse("another kind of object");
    return *object;
  }

  const Poll& poll;

 private:
  friend struct Operation;
  Object& lock(size_t number) const;

  List& values_;
  mutable size_t last_ = 0;
  mutable std::unique_lock<std::recursive_timed_mutex> lock_;
};

struct Operation {
  using Body = std::function<Value(const Arguments&)>;

  /// `signature` is "name parameter...". A last parameter that ends in "..." also takes a list's items one by
  /// one. A name that starts with "_" is only for the classes that each language builds on it.
  Operation(std::string_view signature, Body body);

  Value call(List values, const Poll& poll) const;
  /// Whether it is also a method of tensors.
  bool isMethod() const { return !name.starts_with('_') && !parameters.empty() && parameters[0] == "x"; }

  std::string name;
  std::vector<std::string> parameters;
  bool gathers = false;
  Body body;
};

using Operations = std::vector<Operation>;

const Operations& operations();
const Operation& operation(std::string_view name);

// The parts of the table.
void addTensorOperations(Operations& table);
void addModelOperations(Operations& table);

}  // namespace trestle::bindings
