#pragma once

#include <fmt/format.h>

#include "graph/dtype.h"

namespace trestle::cuda {

/// For a 16-bit float, defines WORD_T(a, b), which packs two, and `multiply`, with which a warp adds the
/// product of 16 x 16 and 16 x 8 of them. With g = lane / 4 and t = lane % 4, a lane has rows g and g + 8 in
/// turn of columns 2t.. and then 2t + 8.. of the first, column g of those rows of the second, and columns 2t
/// and 2t + 1 of rows g and g + 8 of the sums.
inline std::string warpProduct(DType dtype) {
  if (dtype == DType::f32) return "";
  return fmt::format(R"(
#define WORD_T word_{0}
INLINE void multiply(f32 (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
)",
                     toString(dtype));
}

}  // namespace trestle::cuda
