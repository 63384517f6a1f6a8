// What passes between a language and the library. A binding converts to and from these, and knows no more.
#pragma once

#include <mutex>
#include <variant>

#include "formats/description.h"
#include "graph/error.h"
#include "graph/tensor.h"
#include "tensor/array.h"

namespace trestle::bindings {

/// A value of the wrong kind. Languages report it as their TypeError.
class KindError : public InputError {
 public:
  using InputError::InputError;
};

/// Host memory that a caller lends, or that a result owns. What was lent is never written to.
struct HostArray {
  TensorType type;
  Dims strides;
  std::shared_ptr<std::byte> data;

  static std::shared_ptr<const HostArray> owning(Array values);
  bool isDense() const { return sameLayout(type.shape, strides, denseStrides(type.shape)); }
  Array copy() const;
  /// The same memory, which is the engine's.
  Tensor wrapOn(const std::string& engine) const;
};
using ArrayPointer = std::shared_ptr<const HostArray>;

/// A model, an optimizer or the like, which a language only holds and hands back.
struct Object {
  virtual ~Object() = default;
  std::recursive_timed_mutex mutex;
  /// Roughly what it holds, for a collector that goes by that.
  int64_t bytes = 0;
};

class Value;
struct Member;
using List = std::vector<Value>;
using Record = std::vector<Member>;
using Callback = std::function<Value(const List& arguments)>;

class Value {
 public:
  using Variant = std::variant<std::monostate, bool, int64_t, double, std::string, Tensor, ArrayPointer, List,
                               Record, Callback, std::shared_ptr<Object>>;

  // Out of line, or every op of the tables would have a copy of them.
  Value();
  Value(bool value);
  Value(int64_t value);
  Value(double value);
  Value(std::string value);
  Value(const char* value) = delete;
  /// Nothing if it is unset.
  Value(Tensor value);
  Value(const Tensors& values);
  Value(const Dims& values);
  Value(ArrayPointer value);
  Value(List values);
  Value(Record members);
  Value(Callback callback);
  Value(std::shared_ptr<Object> object);
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  template <class T>
  const T* as() const {
    return std::get_if<T>(&variant_);
  }
  bool isNothing() const { return as<std::monostate>() != nullptr; }
  bool isNumber() const {
    return as<bool>() != nullptr || as<int64_t>() != nullptr || as<double>() != nullptr;
  }
  bool isArray() const { return as<Tensor>() != nullptr || as<ArrayPointer>() != nullptr; }
  /// "a list", for messages.
  const char* kind() const;

  // Each throws KindError unless it is one.
  bool flag() const;
  int64_t integer() const;
  double real() const;
  /// It may be a path, so it holds no NUL.
  const std::string& name() const;
  const std::string& text() const;
  /// One whole number, or a list of them.
  Dims dims() const;
  DType dtype() const;
  /// Nothing counts as empty, and another value that is no list as the only item.
  List items() const;
  /// Nothing counts as empty.
  const Record& members() const;
  /// Nothing if the record has no such member.
  const Value& operator[](std::string_view key) const;
  /// The members as an INI file would have them, less those that are nothing.
  std::vector<Setting> settings() const;

  /// From a tensor, an array, a number or nested lists. By default numbers give bool, i64 or f32.
  ArrayPointer array(std::optional<DType> numbers = {}) const;
  /// The same. All but a tensor are copied to the current engine.
  Tensor tensor(std::optional<DType> numbers = {}) const;
  /// The tensors of `items`. A gap is an item that is nothing, and stays unset.
  Tensors tensors(bool allowsGaps = false) const;

  [[noreturn]] void refuse(const char* expected) const;

 private:
  Variant variant_;
};

struct Member {
  std::string key;
  Value value;
};

/// Lists and records nest at most this deep, which also ends a cycle.
constexpr int mostNesting = 32;

}  // namespace trestle::bindings
