// The field numbers of onnx.proto. They are read and written with protozero, which leaves weights where the
// file has them. libprotobuf cannot be linked: SentencePiece's library exports another version of it under
// the same names.
#pragma once

#include <cstdint>

namespace trestle::onnx {

// clang-format off
struct ModelField { enum : uint8_t { irVersion = 1, producer = 2, producerVersion = 3, graph = 7, opset = 8, function = 25 }; };
struct OpsetField { enum : uint8_t { domain = 1, version = 2 }; };
struct GraphField { enum : uint8_t { node = 1, name = 2, initializer = 5, input = 11, output = 12, sparseInitializer = 15 }; };
struct NodeField { enum : uint8_t { input = 1, output = 2, type = 4, attribute = 5, domain = 7, overload = 8 }; };
struct FunctionField { enum : uint8_t { name = 1, input = 4, output = 5, node = 7, domain = 10, attribute = 11, overload = 13 }; };
struct AttributeField {
  enum : uint8_t { name = 1, real = 2, integer = 3, text = 4, tensor = 5, graph = 6, reals = 7, integers = 8, texts = 9, kind = 20, reference = 21 };
};
struct AttributeKind { enum : uint8_t { real = 1, integer, text, tensor, graph, reals, integers, texts }; };
struct TensorField {
  enum : uint8_t { sizes = 1, type = 2, floats = 4, int32s = 5, int64s = 7, name = 8, raw = 9, doubles = 10, uint64s = 11, external = 13, isExternal = 14 };
};
struct EntryField { enum : uint8_t { key = 1, value = 2 }; };
/// A port holds a type, which holds a tensor's type, which holds a shape, which holds axes.
struct PortField { enum : uint8_t { name = 1, type = 2, tensor = 1, element = 1, shape = 2, axis = 1, size = 1, sizeName = 2 }; };
// clang-format on

}  // namespace trestle::onnx
