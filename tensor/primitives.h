// The parallel primitives, on tensors.
#pragma once

#include "graph/tensor.h"
#include "primitives/primitives.h"

namespace trestle::primitives {

/// The tensor's own memory, for as long as that lives. No gradient flows through it. Unless T is const,
/// taking the view counts as changing the tensor.
template <class T>
View<T> viewOf(const Tensor& x) {
  constexpr DType dtype = dtypeOf<std::remove_const_t<T>>();
  if (x.dtype() != dtype)
    throw InputError("a view of {} cannot show {}; cast the tensor first", toString(dtype),
                     toString(x.type()));
  if constexpr (!std::is_const_v<T>) x.touch();
  return {static_cast<T*>(x.data()), x.shape(), x.strides(), &engineNamed(x.engine())};
}

}  // namespace trestle::primitives
