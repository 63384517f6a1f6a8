// What the kernels of sortOp and argExtremeOp share.
#pragma once

#include "engine/call.h"

namespace trestle {

// An element's bits, `raw`, as an unsigned key that sorts in the wanted order, and back. These are formulas
// in the members of Sorting, so that a generated kernel can have them as text. All zeros share a key, and so
// do all NaNs: those values are read again from `source`.
// clang-format off
#define TRESTLE_SORT_KEY                                                                     \
  (flip ^ (infinity == 0 ? raw ^ sign                                                        \
           : (raw & (sign - 1)) > infinity ? ones                                            \
           : raw >= sign ? sign - (raw - sign) : sign + raw))
#define TRESTLE_SORT_VALUE                                                                   \
  (infinity == 0 ? key ^ flip ^ sign                                                         \
   : (key ^ flip) == ones || (key ^ flip) == sign ? *source                                  \
   : (key ^ flip) > sign ? (key ^ flip) - sign : sign + (sign - (key ^ flip)))
// clang-format on

/// A call to sortOp as rows that lie one after another.
struct Sorting {
  /// For KernelRule::claim: asks for that layout, and declines rows whose places do not fit in 32 bits.
  static bool claim(Call& call);
  explicit Sorting(const Call& call);

  int64_t rows;
  int64_t length;
  /// How much of each row is kept.
  int64_t count;
  /// Of an element, and masks of that width. An integer has no infinity, and an unsigned one no sign.
  int64_t bytes;
  uint64_t ones;
  uint64_t sign = 0;
  uint64_t infinity = 0;
  uint64_t flip;
};

/// A call to argExtremeOp as a loopOp of one pass, on the same addresses, if its definition's two would be
/// slower. It takes the maximum of an i64 that has the element's order above and its place below.
std::optional<Call> extremeInOnePass(const Call& call);

}  // namespace trestle
