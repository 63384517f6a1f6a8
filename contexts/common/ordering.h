// What the kernels that sort share.
#pragma once

#include "engine/call.h"

namespace trestle {

// An element's bits, `raw`, as an unsigned key that sorts in the wanted order, and back. These are formulas
// in the members of KeyFormat, so that a generated kernel can have them as text. All zeros share a key, and
// so do all NaNs: those values are read again from `source`.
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

/// Masks as wide as an element. An integer has no infinity, and an unsigned one no sign.
struct KeyFormat {
  KeyFormat(DType dtype, bool descending);

  int64_t bytes;
  uint64_t ones = UINT64_MAX >> (64 - (8 * bytes));
  uint64_t sign = 0;
  uint64_t infinity = 0;
  uint64_t flip;
};

/// The formulas on the host, for an unsigned type as wide as an element.
template <class Raw>
struct Keys {
  explicit Keys(const KeyFormat& format)
      : ones(format.ones), sign(format.sign), infinity(format.infinity), flip(format.flip) {}
  Raw keyOf(Raw raw) const { return TRESTLE_SORT_KEY; }
  Raw valueOf(Raw key, const Raw* source) const { return TRESTLE_SORT_VALUE; }

  Raw ones;
  Raw sign;
  Raw infinity;
  Raw flip;
};

/// A call to sortOp as rows that lie one after another.
struct Sorting : KeyFormat {
  /// For KernelRule::claim: asks for that layout, and declines rows whose places do not fit in 32 bits.
  static bool claim(Call& call);
  explicit Sorting(const Call& call);

  int64_t rows;
  int64_t length;
  /// How much of each row is kept.
  int64_t count;
};

}  // namespace trestle
