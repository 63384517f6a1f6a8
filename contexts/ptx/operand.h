// The code that finds, loads and stores a tensor's elements. Axes are numbered from the innermost, and the
// coordinate on axis n is in the register %atn.
#pragma once

#include <trestle_plugin.h>

#include <vector>

#include "snippets.h"

namespace trestle::ptx {

/// Innermost first.
using Dims = std::vector<int64_t>;

Dims innermostFirst(const TrestleDims& dims);
int64_t product(const Dims& dims);
inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t bytesOf(int dtype);
/// TRESTLE_F32, TRESTLE_I64 or TRESTLE_U32.
int computeType(int dtype);
/// What snippets need to know of a dtype and its compute type.
Holes holesFor(int dtype);

/// Splits %index into coordinates. An axis of size 0 is left alone.
std::string coordinates(const Dims& shape);
/// Adds the coordinates to a register, each times its weight.
std::string addCoordinates(const std::string& sum, const Dims& weights, int64_t scale = 1);

struct Operand {
  int pointer = 0;
  int dtype = TRESTLE_F32;
  Dims strides;
  int64_t alignment = 256;
  /// In bytes.
  int64_t offset = 0;
  /// Between the results of the parts of a split sum.
  int64_t partStride = 0;

  /// The call's inputs are numbered first, then its outputs.
  static Operand of(const TrestleCall& call, int pointer);

  /// Whether every four elements along the axis are one aligned access.
  bool hasVectors(size_t axis = 0) const;
  /// Sets %address to the element at the coordinates.
  std::string address() const;
  /// For `load` and `store`, with that many lanes along axis 0. A broadcast operand has one.
  Holes access(int64_t lanes) const;
  /// Between the coordinates and the registers `name`_0 and on.
  std::string load(const std::string& name, int64_t lanes) const;
  std::string store(const std::string& name, int64_t lanes) const;
};

}  // namespace trestle::ptx
