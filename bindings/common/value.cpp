#include "bindings/common/value.h"

#include <cmath>

#include "tensor/create.h"

namespace trestle::bindings {
namespace {

/// The numbers of nested lists, in order.
struct Leaves {
  std::vector<const Value*> numbers;
  DType dtype = DType::boolean;

  void add(const Value& value, const Dims& shape, int axis) {
    const List* list = value.as<List>();
    if (value.isArray()) throw KindError("expected numbers; join tensors or arrays with stack");
    if (!list && !value.isNumber()) value.refuse(axis == 0 ? "a tensor, an array or numbers" : "a number");
    if (axis == shape.size() ? list != nullptr : !list || std::ssize(*list) != shape[axis])
      throw InputError("the lists are ragged: the first ones have the shape {}", toString(shape));
    if (list) {
      for (const Value& item : *list) add(item, shape, axis + 1);
      return;
    }
    numbers.push_back(&value);
    if (!value.as<bool>()) dtype = promote(dtype, value.as<double>() ? DType::f32 : DType::i64);
  }
};

void checkRange(const Array& given, const Array& integers) {
  const std::vector<double> held = integers.toVector<double>();
  for (size_t i = 0; const double number : given.toVector<double>()) {
    if (std::trunc(number) != held[i++])
      throw InputError("{} does not fit {}", number, toString(integers.dtype()));
  }
}

Array arrayOfNumbers(const Value& value, std::optional<DType> dtype) {
  Dims shape;
  for (const List* list = value.as<List>(); list; list = list->empty() ? nullptr : list->front().as<List>())
    shape.push_back(std::ssize(*list));
  Leaves leaves;
  leaves.add(value, shape, 0);
  if (leaves.numbers.empty()) leaves.dtype = DType::f32;
  const bool isReal = isFloat(leaves.dtype);
  Array exact(isReal ? DType::f64 : DType::i64, shape);
  for (size_t i = 0; const Value* number : leaves.numbers) {
    const Value plain = number->as<bool>() ? Value(static_cast<int64_t>(number->flag())) : *number;
    if (isReal) {
      exact.values<double>()[i++] = plain.real();
    } else {
      exact.values<int64_t>()[i++] = plain.integer();
    }
  }
  Array converted = exact.to(dtype.value_or(leaves.dtype));
  if (dtype && !isFloat(*dtype) && *dtype != DType::boolean) checkRange(exact, converted);
  return converted;
}

/// A list has commas, except that the sizes of a shape have colons.
std::string settingText(const Value& value, bool isShape) {
  if (const auto* flag = value.as<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = value.as<int64_t>()) return std::to_string(*integer);
  if (const auto* real = value.as<double>()) return fmt::format("{}", *real);
  if (value.as<std::string>()) return value.name();
  const List* list = value.as<List>();
  if (!list) value.refuse("text, a number or a list of them");
  std::vector<std::string> parts;
  for (const Value& item : *list) parts.push_back(settingText(item, isShape));
  return join(parts, isShape && !list->empty() && list->front().isNumber() ? ":" : ",");
}

}  // namespace

ArrayPointer HostArray::owning(Array values) {
  const auto held = std::make_shared<Array>(std::move(values));
  return std::make_shared<HostArray>(held->type(), denseStrides(held->shape()),
                                     std::shared_ptr<std::byte>(held, held->bytes().data()));
}

Array HostArray::copy() const {
  Array dense(type.dtype, type.shape);
  copyStrided(type.shape, type.dtype, dense.bytes().data(), denseStrides(type.shape), type.dtype, data.get(),
              strides);
  return dense;
}

Tensor HostArray::wrapOn(const std::string& engine) const {
  const EngineScope scope(engine);
  return wrap(type.dtype, data.get(), type.shape, strides, data);
}

Value::Value() = default;
Value::Value(bool value) : variant_(value) {}
Value::Value(int64_t value) : variant_(value) {}
Value::Value(double value) : variant_(value) {}
Value::Value(std::string value) : variant_(std::move(value)) {}
Value::Value(Tensor value) : variant_(value ? Variant(std::move(value)) : Variant()) {}
Value::Value(const Tensors& values) : variant_(List(values.begin(), values.end())) {}
Value::Value(const Dims& values) : variant_(List(values.begin(), values.end())) {}
Value::Value(ArrayPointer value) : variant_(std::move(value)) {}
Value::Value(List values) : variant_(std::move(values)) {}
Value::Value(Record members) : variant_(std::move(members)) {}
Value::Value(Callback callback) : variant_(std::move(callback)) {}
Value::Value(std::shared_ptr<Object> object) : variant_(std::move(object)) {}
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

const char* Value::kind() const {
  constexpr std::array kinds{"nothing",  "a truth value", "a whole number", "a real number",
                             "text",     "a tensor",      "an array",       "a list",
                             "a record", "a function",    "an object"};
  static_assert(kinds.size() == std::variant_size_v<Variant>);
  return kinds[variant_.index()];
}

void Value::refuse(const char* expected) const { throw KindError("expected {}, not {}", expected, kind()); }

bool Value::flag() const {
  if (!as<bool>()) refuse("true or false");
  return *as<bool>();
}

int64_t Value::integer() const {
  if (!as<int64_t>()) refuse("a whole number");
  return *as<int64_t>();
}

double Value::real() const {
  if (!as<double>() && !as<int64_t>()) refuse("a number");
  return as<double>() ? *as<double>() : static_cast<double>(integer());
}

const std::string& Value::text() const {
  if (!as<std::string>()) refuse("text");
  return *as<std::string>();
}

const std::string& Value::name() const {
  if (text().find('\0') != std::string::npos) throw InputError("'{}' is followed by a NUL", text().c_str());
  return text();
}

Dims Value::dims() const {
  if (!as<List>()) return {integer()};
  Dims dims;
  for (const Value& item : *as<List>()) dims.push_back(item.integer());
  return dims;
}

DType Value::dtype() const {
  if (!as<std::string>()) refuse("the name of a dtype, such as 'f32'");
  std::vector<std::string> names;
  for (int number = 0; number <= static_cast<int>(DType::u1); ++number) {
    const auto dtype = static_cast<DType>(number);
    if (names.emplace_back(toString(dtype)) == text()) return dtype;
  }
  throw InputError("there is no dtype '{}'; use one of: {}", text(), join(names));
}

List Value::items() const { return as<List>() ? *as<List>() : List(isNothing() ? 0 : 1, *this); }

const Record& Value::members() const {
  static const Record none;
  if (!as<Record>() && !isNothing()) refuse("a record of keys and values");
  return isNothing() ? none : *as<Record>();
}

const Value& Value::operator[](std::string_view key) const {
  static const Value nothing;
  const auto found = std::ranges::find(members(), key, &Member::key);
  return found == members().end() ? nothing : found->value;
}

std::vector<Setting> Value::settings() const {
  std::vector<Setting> settings;
  for (const auto& [key, value] : members()) {
    try {
      if (!value.isNothing()) settings.push_back({toLower(key), settingText(value, key.ends_with("_shape"))});
    } catch (const KindError& problem) {
      throw KindError("{}: {}", key, problem.what());
    }
  }
  return settings;
}

ArrayPointer Value::array(std::optional<DType> numbers) const {
  if (as<ArrayPointer>()) return *as<ArrayPointer>();
  return HostArray::owning(as<Tensor>() ? toArray(*as<Tensor>()) : arrayOfNumbers(*this, numbers));
}

Tensor Value::tensor(std::optional<DType> numbers) const {
  if (as<Tensor>()) return *as<Tensor>();
  const ArrayPointer values = array(numbers);
  const auto& [dtype, shape] = values->type;
  return values->isDense() ? trestle::tensor(dtype, values->data.get(), shape.count(), shape)
                           : trestle::tensor(values->copy());
}

Tensors Value::tensors(bool allowsGaps) const {
  Tensors all;
  for (const Value& item : items()) all.push_back(allowsGaps && item.isNothing() ? Tensor() : item.tensor());
  return all;
}

}  // namespace trestle::bindings
