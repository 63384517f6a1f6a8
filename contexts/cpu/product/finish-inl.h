#if defined(TRESTLE_CPU_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRESTLE_CPU_FINISH_INL_H
#undef TRESTLE_CPU_FINISH_INL_H
#else
#define TRESTLE_CPU_FINISH_INL_H
#endif

#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {

/// Applies `finish` to the `count` sums that start at this column and this many elements into the result.
HWY_INLINE Vector finished(Vector sum, const Finish& finish, int64_t column, int64_t offset, int64_t count) {
  if (finish.bias != nullptr) sum = hn::Add(sum, load(finish.bias + column, count));
  if (finish.addend != nullptr) sum = hn::Add(sum, load(finish.addend + offset, count));
  return finish.relu ? rectify(sum) : sum;
}

}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
