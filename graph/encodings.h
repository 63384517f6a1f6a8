// What a kernel need not know: the encoded dtypes and the derived primitives, written in the other
// primitives.
#pragma once

#include "graph/scalar.h"

namespace trestle {

/// The value that a code stands for, in the dtype's compute type.
Scalar decode(Scalar code, DType dtype);
/// The code, as an i64. Floats round to nearest, ties to even. Integers wrap, and bool is whether it is not
/// 0.
Scalar encode(Scalar value, DType dtype);
/// A derived primitive, to a few last places in f32 and f64 alike.
Scalar define(Prim prim, Scalar a);

}  // namespace trestle
