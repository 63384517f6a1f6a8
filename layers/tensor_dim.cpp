#include "layers/tensor_dim.h"

#include <ostream>

#include "layers/property.h"

namespace trestle {

TensorDim::TensorDim(std::initializer_list<size_t> sizes) : sizes_{1, 1, 1, 1} {
  if (sizes.size() > MAXDIM) throw InputError("a TensorDim has four axes, not {}", sizes.size());
  std::ranges::copy_backward(sizes, sizes_.end());
}

TensorDim::TensorDim(const std::string& text) {
  const Kind<Dims> kind = kinds::shape();
  const std::optional<Dims> sample = kind.parse({"", text});
  if (!sample) throw InputError("TensorDim('{}'): expected {}", text, kind.expected);
  const std::vector<std::string> pieces = split(text, ':');
  const int64_t samples = pieces.size() == MAXDIM ? kinds::integer(1).parse({"", pieces[0]}).value() : 1;
  *this = of({samples, (*sample)[0], (*sample)[1], (*sample)[2]});
}

TensorDim TensorDim::of(const Dims& shape) {
  TensorDim result;
  std::copy_n(shape.begin(), MAXDIM, result.sizes_.begin());
  return result;
}

Dims TensorDim::dims() const {
  Dims shape;
  for (const size_t size : sizes_) shape.push_back(static_cast<int64_t>(size));
  return shape;
}

std::ostream& operator<<(std::ostream& out, const TensorDim& shape) {
  return out << toColonString(shape.dims());
}

}  // namespace trestle
