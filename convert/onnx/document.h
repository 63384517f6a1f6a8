// An ONNX file as plain structs.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "tensor/array.h"

namespace trestle::onnx {

constexpr int64_t oldestOpset = 7;
constexpr int64_t newestOpset = 29;
constexpr size_t mostBytes = INT32_MAX;
constexpr int64_t mostOperations = 1'000'000;

struct ElementType {
  /// Its number in TensorProto.DataType.
  int64_t code;
  std::string_view name;
  /// What holds its values: the same type, or for integers that have no DType, a wider one.
  DType dtype;
  int bits;
  bool isSigned = true;

  bool isWidened() const { return bits < byteSize(dtype, 8); }
};
/// Throws InputError for one that is not supported.
const ElementType& elementType(int64_t code);
const ElementType& elementType(DType dtype);

struct Constant {
  /// These share the array's memory.
  static Constant of(Array values);
  static Constant of(const std::vector<int64_t>& list);
  Array array() const;
  std::span<const std::byte> bytes() const { return {data.get(), static_cast<size_t>(type.bytes())}; }
  /// In a file, where a widened type takes fewer.
  int64_t storedBytes() const { return ((type.shape.count() * element->bits) + 7) / 8; }

  TensorType type;
  const ElementType* element = nullptr;
  std::shared_ptr<const std::byte> data;
  /// False for the value of a Constant op.
  bool isInitializer = true;
  /// If not empty, the values are written to no file but named as lying there, from `offset` on.
  std::string location;
  int64_t offset = 0;
};

struct Graph;
using Attribute = std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                               std::vector<std::string>, Constant, std::shared_ptr<const Graph>>;

struct Operation {
  /// With its domain in front, unless that is ONNX's own.
  std::string type;
  /// "" for one that is left out.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
};

/// An input or output of a graph.
struct Port {
  struct Axis {
    /// Negative if it is open.
    int64_t size = -1;
    std::string name;
  };

  std::string name;
  /// 0 if it is not stated, or the value is not a tensor.
  int64_t code = 0;
  std::optional<std::vector<Axis>> shape;
};
/// "input_ids: int64[batch, 128]".
std::string toString(const Port& port);

struct Graph {
  /// Without those that have an initializer.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Operation> operations;
  std::map<std::string, Constant> constants;
};

struct Document {
  int64_t opset = 0;
  Graph graph;
};

/// Gives a tensor's external data, from its location, its offset and the size that its type needs.
using DataReader = std::function<std::shared_ptr<const std::byte>(const std::string& location, int64_t offset,
                                                                  int64_t bytes)>;

/// The file's own functions are inlined, and Constant ops become constants. Those refer to `bytes`, which
/// `owner` keeps alive.
Document parse(std::span<const std::byte> bytes, std::shared_ptr<const void> owner,
               const DataReader& readData);
std::string serialize(const Document& document);

/// External data must lie in the file's folder or below it.
Document readDocument(const std::filesystem::path& path);
/// Writes atomically. If the constants take more than `mostInside` bytes, the large ones go to PATH.data.
void writeDocument(const std::filesystem::path& path, Document document, int64_t mostInside = 1'900'000'000);

/// Leaves only what the outputs need, each operation after those that it reads. Unless `cuts` is empty, those
/// tensors become the outputs, and inputs that they do not need go too.
void prune(Graph& graph, const std::vector<std::string>& cuts = {});
/// Its inputs, and every name that the graphs inside it read.
std::vector<std::string> namesRead(const Operation& operation);
/// Visits the operations of a graph and of the graphs inside them.
void forEachOperation(const Graph& graph, const std::function<void(const Operation&)>& visit);

}  // namespace trestle::onnx
