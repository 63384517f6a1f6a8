// Memory to and from other Python libraries, through DLPack and the buffer protocol.
#pragma once

#include "bindings/common/value.h"
#include "bindings/python/gil.h"

namespace trestle::bindings {

/// A HostArray, or a tensor for a GPU's memory. Neither is a copy.
Value borrowArray(nb::handle source);
/// Shares the memory, unless that is read-only.
Tensor fromDlpack(nb::handle source);

nb::object toNumpy(const ArrayPointer& array);
/// Shares the memory of a tensor on the host, and copies any other.
nb::object toNumpy(Tensor x);

/// Tensor.__dlpack_device__ and Tensor.__dlpack__.
nb::tuple dlpackDevice(const Tensor& x);
nb::object toDlpack(Tensor x, nb::handle stream, nb::handle maxVersion, nb::handle device, nb::handle copies);

}  // namespace trestle::bindings
