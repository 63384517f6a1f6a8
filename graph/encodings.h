// What a kernel need not know: the encoded dtypes and the derived primitives, written in the other
// primitives.
#pragma once

#include "graph/op.h"
#include "graph/scalar.h"

namespace trestle {

/// The value that a code stands for, in the dtype's compute type.
Scalar decode(Scalar code, DType dtype);
/// The code, as an i64. Floats round to nearest, ties to even. Integers wrap, and bool is whether it is not
/// 0.
Scalar encode(Scalar value, DType dtype);
/// A derived primitive, to a few last places in f32 and f64 alike.
Scalar define(Prim prim, Scalar a);

/// `encode` on a whole tensor, for an engine that has a quicker way than the formula. Attribute: `dtype`.
extern const Op encodeOp;
/// Whether that takes this cast: to an 8-bit float, from one of up to 32 bits.
bool isEncodable(DType from, DType to);

}  // namespace trestle
