// From plain structs to the bytes of a file.
#include <array>
#include <protozero/pbf_writer.hpp>

#include "convert/onnx/document.h"
#include "convert/onnx/schema.h"
#include "engine/system.h"
#include "graph/error.h"
#include "graph/version.h"

namespace trestle::onnx {
namespace {

/// Made from its parent and a field, it adds a message there as it is destroyed, unless that is empty.
using Message = protozero::pbf_writer;

/// Integers of 2, 4 or 16 bits, from the type that holds them.
std::string narrow(const Constant& constant) {
  const int bits = constant.element->bits;
  std::string bytes(constant.storedBytes(), 0);
  for (size_t i = 0; const uint32_t value : constant.array().toVector<uint32_t>()) {
    const uint32_t field = (value & ((1U << bits) - 1)) << (i * bits % 8);
    for (int part = 0; part * 8 < bits; ++part) {
      char& byte = bytes[(i * bits / 8) + part];
      byte = static_cast<char>(static_cast<uint8_t>(byte) | (field >> (8 * part)));
    }
    ++i;
  }
  return bytes;
}

void write(const Graph& graph, Message out);

void write(const Constant& constant, const std::string& name, Message out) {
  for (const int64_t size : constant.type.shape) out.add_int64(TensorField::sizes, size);
  out.add_int64(TensorField::type, constant.element->code);
  out.add_string(TensorField::name, name);
  if (!constant.location.empty()) {
    out.add_bool(TensorField::isExternal, true);
    for (const auto& [key, value] : {std::pair("location", constant.location),
                                     {"offset", std::to_string(constant.offset)},
                                     {"length", std::to_string(constant.storedBytes())}}) {
      Message entry(out, TensorField::external);
      entry.add_string(EntryField::key, key);
      entry.add_string(EntryField::value, value);
    }
  } else if (constant.element->isWidened()) {
    out.add_bytes(TensorField::raw, narrow(constant));
  } else if (!constant.bytes().empty()) {
    out.add_bytes(TensorField::raw, reinterpret_cast<const char*>(constant.data.get()),
                  constant.bytes().size());
  }
}

void write(const Attribute& value, const std::string& name, Message out) {
  using Kind = AttributeKind;
  // In the order of the variant.
  constexpr std::array kinds{Kind::integer, Kind::real,  Kind::text,   Kind::integers,
                             Kind::reals,   Kind::texts, Kind::tensor, Kind::graph};
  out.add_string(AttributeField::name, name);
  out.add_int64(AttributeField::kind, kinds.at(value.index()));
  if (const auto* number = std::get_if<int64_t>(&value)) out.add_int64(AttributeField::integer, *number);
  if (const auto* number = std::get_if<double>(&value))
    out.add_float(AttributeField::real, static_cast<float>(*number));
  if (const auto* text = std::get_if<std::string>(&value)) out.add_string(AttributeField::text, *text);
  if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) {
    for (const int64_t number : *list) out.add_int64(AttributeField::integers, number);
  }
  if (const auto* list = std::get_if<std::vector<double>>(&value)) {
    for (const double number : *list) out.add_float(AttributeField::reals, static_cast<float>(number));
  }
  if (const auto* list = std::get_if<std::vector<std::string>>(&value)) {
    for (const std::string& text : *list) out.add_string(AttributeField::texts, text);
  }
  if (const auto* tensor = std::get_if<Constant>(&value)) write(*tensor, "", {out, AttributeField::tensor});
  if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value))
    write(**graph, {out, AttributeField::graph});
}

void write(const Port& port, Message out) {
  out.add_string(PortField::name, port.name);
  if (port.code == 0) return;
  Message type(out, PortField::type);
  Message tensor(type, PortField::tensor);
  tensor.add_int64(PortField::element, port.code);
  if (!port.shape) return;
  std::string bytes;  // Apart, since a scalar's shape is an empty message.
  Message shape(bytes);
  for (const auto& [size, name] : *port.shape) {
    Message axis(shape, PortField::axis);
    size >= 0 ? axis.add_int64(PortField::size, size) : axis.add_string(PortField::sizeName, name);
  }
  tensor.add_message(PortField::shape, bytes);
}

void write(const Operation& operation, Message out) {
  for (const std::string& name : operation.inputs) out.add_string(NodeField::input, name);
  for (const std::string& name : operation.outputs) out.add_string(NodeField::output, name);
  out.add_string(NodeField::type, operation.type);
  for (const auto& [name, value] : operation.attributes) write(value, name, {out, NodeField::attribute});
}

void write(const Graph& graph, Message out) {
  out.add_string(GraphField::name, "graph");
  for (const Port& port : graph.inputs) write(port, {out, GraphField::input});
  for (const Port& port : graph.outputs) write(port, {out, GraphField::output});
  for (const auto& [name, constant] : graph.constants) {
    if (constant.isInitializer) {
      write(constant, name, {out, GraphField::initializer});
    } else {
      write(Operation{"Constant", {}, {name}, {{"value", constant}}}, {out, GraphField::node});
    }
  }
  for (const Operation& operation : graph.operations) write(operation, {out, GraphField::node});
}

}  // namespace

std::string serialize(const Document& document) {
  constexpr int64_t irVersion = 8;  // The first that has opset 18, which export writes.
  std::string bytes;
  int64_t inside = 0;
  for (const auto& [name, constant] : document.graph.constants)
    inside += constant.location.empty() ? constant.storedBytes() : 0;
  os::reserve(bytes, inside + (inside / 8));  // With room for the names and ops.
  Message model(bytes);
  model.add_int64(ModelField::irVersion, irVersion);
  model.add_string(ModelField::producer, "Trestle");
  model.add_string(ModelField::producerVersion, TRESTLE_VERSION);
  write(document.graph, {model, ModelField::graph});
  Message(model, ModelField::opset).add_int64(OpsetField::version, document.opset);
  if (bytes.size() > mostBytes) throw InputError("the graph is larger than ONNX's limit of 2 GiB");
  return bytes;
}

}  // namespace trestle::onnx
