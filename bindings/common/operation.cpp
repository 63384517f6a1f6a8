#include "bindings/common/operation.h"

namespace trestle::bindings {

std::string withOwnOptions(std::string message) {
  constexpr std::pair<std::string_view, std::string_view> options[] = {
      {"--set ", "the setting "},
      {"--rename FROM=TO", "the option rename, a list of 'FROM=TO'"},
      {"--partial", "the option partial"},
      {"--layout ", "the layout "},
      {"--type ", "type "},
      {"--for-torch", "the type 'torch'"}};
  for (const auto& [flag, own] : options) {
    for (size_t at = message.find(flag); at != std::string::npos; at = message.find(flag, at + 1)) {
      if (at == 0 || message[at - 1] == ' ') message.replace(at, flag.size(), own);
    }
  }
  return message;
}

Callback Arguments::callback(size_t number) const {
  if (!has(number)) return {};
  if (!(*this)[number].as<Callback>()) values_[number].refuse("a function");
  return *values_[number].as<Callback>();
}

const Tensor& Arguments::tensor(size_t number) const {
  if (const auto* x = (*this)[number].as<Tensor>()) return *x;
  const auto isWide = [](const Value& other) {
    return other.as<Tensor>() && other.as<Tensor>()->dtype() == DType::f64;
  };
  // Beside an f64 tensor, a list keeps its digits, as a single number does.
  Tensor x = values_[number].tensor();
  if (values_[number].as<List>() && x.dtype() == DType::f32 && std::ranges::any_of(values_, isWide))
    x = values_[number].tensor(DType::f64);
  values_[number] = std::move(x);
  return *values_[number].as<Tensor>();
}

Object& Arguments::lock(size_t number) const {
  const auto* object = (*this)[number].as<std::shared_ptr<Object>>();
  if (!object) values_[number].refuse("an object");
  lock_ = std::unique_lock((*object)->mutex, std::try_to_lock);
  while (!lock_ && !lock_.try_lock_for(std::chrono::milliseconds(20))) poll();
  return **object;
}

Operation::Operation(std::string_view signature, Body body)
    : gathers(signature.ends_with("...")), body(std::move(body)) {
  parameters = split(signature.substr(0, signature.find('.')), ' ');
  name = parameters[0];
  parameters.erase(parameters.begin());
}

Value Operation::call(List values, const Poll& poll) const {
  if (values.size() > parameters.size()) {
    if (!gathers) throw KindError("{}({}) was given {} arguments", name, join(parameters), values.size());
    values[parameters.size() - 1] = List(values.begin() + std::ssize(parameters) - 1, values.end());
  }
  values.resize(parameters.size());
  const Arguments arguments(values, poll);
  try {
    return body(arguments);
  } catch (const KindError& problem) {
    throw KindError("{}: {}: {}", name.substr(name.find_first_not_of('_')), parameters.at(arguments.last_),
                    problem.what());
  }
}

const Operations& operations() {
  static const Operations table = [] {
    Operations all;
    addTensorOperations(all);
    addModelOperations(all);
    return all;
  }();
  return table;
}

const Operation& operation(std::string_view name) {
  const auto found = std::ranges::find(operations(), name, &Operation::name);
  if (found == operations().end()) throw Error("there is no operation '{}'", name);
  return *found;
}

}  // namespace trestle::bindings
