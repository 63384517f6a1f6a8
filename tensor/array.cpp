#include "tensor/array.h"

#include "engine/system.h"
#include "graph/error.h"
#include "tensor/create.h"
#include "tensor/trace.h"

namespace trestle {

Array::Array(DType dtype, const Dims& shape) : type_{dtype, shape} {
  os::reserve(bytes_, type_.bytes());
  bytes_.resize(type_.bytes());
}

Array::Array(const TensorType& type, std::vector<std::byte> bytes) : type_(type), bytes_(std::move(bytes)) {
  if (std::ssize(bytes_) != type.bytes())
    throw InputError("{} needs {} bytes, not {}", toString(type), type.bytes(), bytes_.size());
}

Array Array::to(DType dtype) const {
  if (isEncoded(dtype) || isEncoded(type_.dtype)) {
    const Untraced untraced;
    const EngineScope scope("cpu");
    return toArray(cast(tensor(*this), dtype));
  }
  Array result(dtype, shape());
  copyStrided({count()}, dtype, result.bytes_.data(), {1}, type_.dtype, bytes_.data(), {1});
  return result;
}

void Array::reshape(const Dims& shape) {
  if (shape.count() != count()) throw InputError("cannot reshape {} to {}", toString(type_), toString(shape));
  type_.shape = shape;
}

void Array::assign(std::span<const std::byte> bytes) {
  if (bytes.size() != bytes_.size()) {
    throw InputError("{} needs {} values, not {}", toString(type_), count(),
                     bytes.size() / byteSize(dtype(), 1));
  }
  std::copy_n(bytes.data(), bytes.size(), bytes_.data());
}

void Array::expect(DType dtype) const {
  if (dtype != type_.dtype) throw InputError("the array is {}, not {}", toString(type_), toString(dtype));
}

}  // namespace trestle
