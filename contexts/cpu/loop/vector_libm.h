// Tells the compiler that glibc's libmvec has these functions for whole vectors, so loops that call them
// vectorise. <math.h> says so only under -ffast-math. They cover every argument, to four last places.
#pragma once

#include <cmath>

#if defined(TRESTLE_LIBMVEC) && !defined(__clang__)
// clang-format off
#define X(name)                                                     \
  extern "C" [[gnu::simd("notinbranch")]] float name##f(float) noexcept; \
  extern "C" [[gnu::simd("notinbranch")]] double name(double) noexcept;
X(exp) X(expm1) X(log) X(log1p) X(log2) X(log10) X(tanh) X(erf) X(cbrt)
X(sin) X(cos) X(tan) X(asin) X(acos) X(atan)
#undef X
    // clang-format on
    extern "C" [[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
extern "C" [[gnu::simd("notinbranch")]] double pow(double, double) noexcept;
#endif
