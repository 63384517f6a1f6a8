#include "operand.h"

#include <algorithm>
#include <numeric>

namespace trestle::ptx {
namespace {

struct Storage {
  int64_t bytes;
  const char* stored;
  int computeType;
  const char* format = "plain";
};

const Storage& storageOf(int dtype) {
  static const std::map<int, Storage> all{
      {TRESTLE_F32, {4, "f32", TRESTLE_F32}},
      {TRESTLE_F16, {2, "u16", TRESTLE_F32, "f16"}},
      {TRESTLE_BF16, {2, "u16", TRESTLE_F32, "bf16"}},
      {TRESTLE_I64, {8, "s64", TRESTLE_I64}},
      {TRESTLE_I32, {4, "s32", TRESTLE_I64}},
      {TRESTLE_U32, {4, "u32", TRESTLE_U32}},
      {TRESTLE_I8, {1, "s8", TRESTLE_I64}},
      {TRESTLE_U8, {1, "u8", TRESTLE_I64}},
  };
  return all.at(dtype);
}

std::string coordinate(size_t axis) { return "%at" + std::to_string(axis); }

}  // namespace

Dims innermostFirst(const TrestleDims& dims) {
  Dims turned(dims.at, dims.at + dims.rank);
  std::ranges::reverse(turned);
  return turned;
}

int64_t product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies());
}

int64_t bytesOf(int dtype) { return storageOf(dtype).bytes; }
int computeType(int dtype) { return storageOf(dtype).computeType; }

Holes holesFor(int dtype) {
  const Storage& storage = storageOf(dtype);
  const Storage& computed = storageOf(storage.computeType);
  const bool real = storage.computeType == TRESTLE_F32;
  return {{"stored", storage.stored},
          {"format", storage.format},
          {"type", computed.stored},
          {"bits", 8 * computed.bytes},
          {"real", real},
          {"rounding", real ? ".rn" : ""},
          {"zero", real ? "0.0" : "0"},
          {"one", real ? "1.0" : "1"}};
}

std::string coordinates(const Dims& shape) {
  uint64_t count = 1;
  for (const int64_t size : shape) count *= std::max<int64_t>(size, 1);
  std::string code;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto size = static_cast<uint64_t>(shape[axis]);
    if (size == 0) continue;
    const Holes holes{{"d", coordinate(axis)}, {"bits", 64}, {"size", size}};
    if (size == 1 || size == count) {
      code += expand("move", holes + Holes{{"a", size == 1 ? "0" : "%index"}});
    } else {
      // The reciprocal gives exact quotients while the index times the size fits in 64 bits.
      code += expand("peel",
                     holes + Holes{{"reciprocal", count <= UINT64_MAX / size ? UINT64_MAX / size + 1 : 0}});
    }
    count /= size;
  }
  return code;
}

std::string addCoordinates(const std::string& sum, const Dims& weights, int64_t scale) {
  std::string code;
  // Outermost first: those terms change least often, so the assembler can lift them out of loops.
  for (size_t axis = weights.size(); axis-- > 0;) {
    if (weights[axis] != 0)
      code += expand("advance", {{"d", sum}, {"by", coordinate(axis)}, {"stride", weights[axis] * scale}});
  }
  return code;
}

Operand Operand::of(const TrestleCall& call, int pointer) {
  const TrestleTensor& tensor =
      pointer < call.input_count ? call.inputs[pointer] : call.outputs[pointer - call.input_count];
  return {pointer, tensor.dtype, innermostFirst(tensor.strides), tensor.alignment};
}

bool Operand::hasVectors(size_t axis) const {
  for (size_t other = 0; other < strides.size(); ++other) {
    if (other == axis ? strides[other] != 1 : strides[other] % 4 != 0) return false;
  }
  return bytesOf(dtype) <= 4 && alignment % (4 * bytesOf(dtype)) == 0 && partStride % 4 == 0;
}

std::string Operand::address() const {
  std::string code = expand("pointer", {{"number", pointer}, {"offset", offset}});
  if (partStride != 0)
    code += expand("advance", {{"d", "%address"}, {"by", "%part"}, {"stride", partStride * bytesOf(dtype)}});
  return code + addCoordinates("%address", strides, bytesOf(dtype));
}

Holes Operand::access(int64_t lanes) const {
  const int64_t stride = lanes == 1 ? 0 : strides[0];
  return holesFor(dtype) + Holes{{"lanes", stride == 0 ? 1 : lanes},
                                 {"vector", lanes == 4 && hasVectors()},
                                 {"step", stride * bytesOf(dtype)},
                                 {"when", ""}};
}

std::string Operand::load(const std::string& name, int64_t lanes) const {
  return address() + expand("load", access(lanes) + Holes{{"v", name}});
}

std::string Operand::store(const std::string& name, int64_t lanes) const {
  return address() + expand("store", access(lanes) + Holes{{"v", name}});
}

}  // namespace trestle::ptx
