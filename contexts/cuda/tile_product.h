// Source text for kernels that multiply matrices in shared memory.
#pragma once

#include <string_view>

namespace trestle::cuda {

/// A warp adds 16 * MB rows from m and 8 * NB columns from n of a x b to `d`. NB is even, K is a multiple of
/// 16, and MB is 1 unless the terms are plain fp32. PA and PB are the pitches of a and b, which lie
/// transposed if AT or BT. Of each block of 16 by 8, a lane holds column lane % 4 * 2 and the next, in row
/// lane / 4 and 8 below.
constexpr std::string_view tileProductText = R"(
template <bool TRANSPOSED> INLINE void fragments(u32 (&r)[4], const void* p) {
  const u32 address = (u32)__cvta_generic_to_shared(p);
  if (TRANSPOSED) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}
// The instruction cuts off the low bits. Half a last place more, on average, rounds instead, and keeps NaNs.
INLINE u32 toTf32(f32 x) { return __float_as_uint(x * 1.00035f); }
#define MMA(shape, type, d, a, b0, b1) asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool HALF, int MB, int NB, int K, bool AT, int PA, bool BT, int PB, class T>
INLINE void multiply(f32 (*d)[4], const T* a, const T* b, int m, int n) {
  const int lane = THREAD % 32, g = lane / 4, c = lane % 4;
  const auto left = [&](int i, int k) { return a + (AT ? k * PA + m + i : (m + i) * PA + k); };
  const auto right = [&](int k, int j) { return b + (BT ? (n + j) * PB + k : k * PB + n + j); };
  if constexpr (sizeof(T) == 2) {
    const int line = lane % 8, low = lane & 8, high = lane / 16 * 8;
#pragma unroll 4
    for (int k = 0; k < K; k += 16) {
      u32 x[4], y[4];
      fragments<AT>(x, AT ? left(low, k + high + line) : left(low + line, k + high));
#pragma unroll
      for (int j = 0; j < NB; ++j) {
        if (j % 2 == 0) fragments<!BT>(y, BT ? right(k + low, j * 8 + high + line) : right(k + low + line, j * 8 + high));
        if (HALF) MMA("m16n8k16", "f16", d[j], x, y[j % 2 * 2], y[j % 2 * 2 + 1]);
        else MMA("m16n8k16", "bf16", d[j], x, y[j % 2 * 2], y[j % 2 * 2 + 1]);
      }
    }
  } else if constexpr (TF32) {
#pragma unroll 4
    for (int first = 0; first < K; first += 8) {
      const int k = first + c;
      const u32 x[4]{toTf32(*left(g, k)), toTf32(*left(g + 8, k)), toTf32(*left(g, k + 4)), toTf32(*left(g + 8, k + 4))};
#pragma unroll
      for (int j = 0; j < NB; ++j) MMA("m16n8k8", "tf32", d[j], x, toTf32(*right(k, j * 8 + g)), toTf32(*right(k + 4, j * 8 + g)));
    }
  } else {
#pragma unroll 2
    for (int first = 0; first < K; first += 4) {
#pragma unroll
      for (int i = 0; i < MB * NB * 16; ++i) {
        const int k = first + i / (MB * NB * 4), j = i / 4 % (MB * NB);
        d[j][i % 4] += *left(j / NB * 16 + i / 2 % 2 * 8 + g, k) * *right(k, j % NB * 8 + c * 2 + i % 2);
      }
    }
  }
}
)";

}  // namespace trestle::cuda
