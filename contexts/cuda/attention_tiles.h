// The two ways in which matrix_attention.cpp moves and multiplies tiles of 64 rows, as source text. Each
// defines fetch, arrive, multiply, mix, await and store.
#pragma once

#include <string_view>

namespace trestle::cuda {

/// Element i of a thread's Sums is in row EIGHT(i) * 8 + lane / 4 of its warp's 16, and in COLUMN(i).
constexpr std::string_view commonTilesText = R"(
#undef KERNEL
#define KERNEL KERNEL_FOR(RESIDENT)
constexpr int PANELS = (WIDTH + 63) / 64, PER_UNIT = 16 / sizeof(Stored), UNITS = WIDTH / PER_UNIT;
constexpr f32 LOG2E = 1.44269504f;
#define EIGHT(i) ((i) / 2 % 2)
#define COLUMN(i) ((i) / 4 * 8 + (i) % 2 + THREAD % 4 * 2)
#define EACH(i, n) UNROLL for (int i = 0; i < n; ++i)
typedef f32 Sums[32];
INLINE u32 packed(f32 a, f32 b) { u32 y; asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a)); return y; }
INLINE void copy(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
)";

/// For Hopper, and 16-bit rows of 64 or 128. In shared memory a tile is one or two panels of 64 x 64, each
/// row's 16-byte units reordered as wgmma wants. Products run in the background until they are awaited.
constexpr std::string_view warpgroupTilesText = R"(
constexpr bool BACKGROUND = true;
constexpr u32 PANEL = 8192;
INLINE void arrive() { asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory"); }
#define SUMS4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS(d) SUMS4(d, 0), SUMS4(d, 4), SUMS4(d, 8), SUMS4(d, 12), SUMS4(d, 16), SUMS4(d, 20), SUMS4(d, 24), SUMS4(d, 28)
#define WGMMA(adds) "{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE \
  " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
INLINE u64 described(u32 address) { return (u64)0x40000040 << 32 | (address / 16 + (64 << 16)); }
INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await(Sums& d) { asm volatile("wgmma.wait_group.sync.aligned %32;" : SUMS(d) : "n"(pending) : "memory"); }

// Starts d = a x the transpose of b.
INLINE void multiply(Sums& d, u32 a, u32 b) {
  begin();
  EACH(k, 4 * PANELS) {
    const u32 along = k / 4 * PANEL + k % 4 * 32;
    asm volatile(WGMMA("%34") "%32, %33, p, 1, 1, 0, 0; }" : SUMS(d) : "l"(described(a + along)), "l"(described(b + along)), "r"(k));
  }
  commit();
}
// Starts d += weights x m.
INLINE void mix(Sums (&d)[PANELS], const Sums& weights, u32 m) {
  u32 a[16];
  EACH(i, 16) a[i] = packed(weights[2 * i], weights[2 * i + 1]);
  EACH(i, 16) asm volatile("" : "+r"(a[i]));
  EACH(p, PANELS) asm volatile("" : SUMS(d[p]));
  begin();
  EACH(k, 4) EACH(p, PANELS) {
    asm volatile(WGMMA("1") "{%32,%33,%34,%35}, %36, p, 1, 1, 1; }" : SUMS(d[p])
                 : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]), "l"(described(m + p * PANEL + k * 2048)));
  }
  commit();
}

INLINE u32 placeOf(u32 row, u32 unit) { return unit / 8 * PANEL + row * 128 + (unit ^ row) % 8 * 16; }
// Rows past the end are zeros.
INLINE void fetch(u32 to, Rows from, int first) {
  constexpr u32 units = 8 * PANELS, step = THREADS / units;
  const u32 row = THREAD / units, unit = THREAD % units;
  const Stored* const start = from.first + (first + row) * from.stride + unit * 8;
  EACH(n, 64 / step) {
    const bool exists = WHOLE || first + row + n * step < from.count;
    copy(to + placeOf(row, unit) + n * step * 128, exists ? start + n * step * from.stride : from.first, exists);
  }
}
// A warp's 16 rows go through shared memory, to leave it in whole lines.
INLINE void store(Rows to, int first, char* tile, const Sums (&d)[PANELS], f32 upper, f32 lower) {
  const u32 top = THREAD / 32 * 16, lane = THREAD % 32;
  EACH(p, PANELS) UNROLL for (int i = 0; i < 32; i += 2) {
    const f32 factor = EIGHT(i) ? lower : upper;
    *(u32*)(tile + placeOf(top + EIGHT(i) * 8 + lane / 4, p * 8 + i / 4) + lane % 4 * 4) = packed(d[p][i] * factor, d[p][i + 1] * factor);
  }
  __syncwarp();
  EACH(n, 4 * PANELS) {
    const u32 row = top + (n * 32 + lane) / (8 * PANELS), unit = lane % (8 * PANELS);
    if (first + row < to.count) *(int4*)(to.first + (first + row) * to.stride + unit * 8) = *(int4*)(tile + placeOf(row, unit));
  }
}
)";

/// For any card with matrix units for bf16, and follows tileProductText. A tile's rows are padded with zeros
/// to WIDTH, and then by a unit, so that eight of them start in different banks.
constexpr std::string_view warpTilesText = R"(
constexpr bool BACKGROUND = false;
constexpr u32 PITCH = TILE / 64;
INLINE void arrive() { asm volatile("cp.async.wait_all;" ::: "memory"); }
template <int pending> INLINE void await(Sums&) {}
INLINE char* inShared(u32 address) { return (char*)__cvta_shared_to_generic(address); }

// Registers of a factor. A true fp32 number is the sum of two in tf32, which hold 23 of its 24 bits.
template <int N> struct Factor {
  u32 high[N], low[N];
  __device__ __forceinline__ Factor(const u32* words) {
    EACH(i, N) {
      const f32 x = __uint_as_float(words[i]);
      high[i] = sizeof(Stored) == 2 ? words[i] : TF32 ? toTf32(x) : words[i] + 0x1000 & 0xffffe000;
      low[i] = __float_as_uint(x - __uint_as_float(high[i]));
    }
  }
};
// Adds to a block of 16 x 8 the product of 32 bytes of each row.
INLINE void add(f32* d, const Factor<4>& a, const Factor<2>& b) {
  if (sizeof(Stored) == 2) MMA("m16n8k16", TYPE, d, a.high, b.high[0], b.high[1]);
  else if (TF32) MMA("m16n8k8", "tf32", d, a.high, b.high[0], b.high[1]);
  else {
    // The matrix units round their sums towards zero, which would add up along a row.
    f32 part[4] = {};
    MMA("m16n8k8", "tf32", part, a.low, b.high[0], b.high[1]);
    MMA("m16n8k8", "tf32", part, a.high, b.low[0], b.low[1]);
    MMA("m16n8k8", "tf32", part, a.high, b.high[0], b.high[1]);
    EACH(i, 4) d[i] += part[i];
  }
}

// d = a x the transpose of b.
INLINE void multiply(Sums& d, u32 a, u32 b) {
  const u32 lane = THREAD % 32;
  a += (THREAD / 32 * 16 + lane % 16) * PITCH + lane / 16 * 16;
  b += (lane / 16 * 8 + lane % 8) * PITCH + (lane & 8) * 2;
  EACH(i, 32) d[i] = 0;
#pragma unroll (sizeof(Stored) == 2 ? UNITS / 2 : TF32 ? 4 : 1)
  for (int k = 0; k < UNITS / 2; ++k) {
    u32 x[4], y[4];
    fragments<false>(x, inShared(a + k * 32));
    const Factor<4> left(x);
    EACH(j, 8) {
      if (j % 2 == 0) fragments<false>(y, inShared(b + j * 8 * PITCH + k * 32));
      add(d + 4 * j, left, y + j % 2 * 2);
    }
  }
}
// d += weights x m.
INLINE void mix(Sums (&d)[PANELS], const Sums& weights, u32 m) {
  const u32 lane = THREAD % 32;
  EACH(k, 32 / PER_UNIT) {
    u32 x[4], y[4];
    // In 32 bits a lane has columns 2t and 2t + 1 where the instruction expects t and t + 4. So it reads the
    // rows of m in that order too.
    EACH(i, 4) x[i] = sizeof(Stored) == 2 ? packed(weights[8 * k + 2 * i], weights[8 * k + 2 * i + 1]) : __float_as_uint(weights[4 * k + i % 2 * 2 + i / 2]);
    const Factor<4> left(x);
    EACH(j, WIDTH / 8) {
      if (sizeof(Stored) == 4) { EACH(i, 2) y[j % 2 * 2 + i] = *(u32*)inShared(m + (k * 8 + lane % 4 * 2 + i) * PITCH + (j * 8 + lane / 4) * 4); }
      else if (j % 2 == 0) fragments<true>(y, inShared(m + (k * 16 + lane % 16) * PITCH + (j + lane / 16) * 16));
      add(d[j / 8] + j % 8 * 4, left, y + j % 2 * 2);
    }
  }
}

INLINE void fetch(u32 to, Rows from, int first) {
  EACH(n, UNITS / 2) {
    const u32 row = (n * THREADS + THREAD) / UNITS, unit = (n * THREADS + THREAD) % UNITS;
    const bool exists = (WHOLE || first + row < from.count) && unit * PER_UNIT < from.width;
    copy(to + row * PITCH + unit * 16, exists ? from.first + (first + row) * from.stride + unit * PER_UNIT : from.first, exists);
  }
}
INLINE void store(Rows to, int first, char*, const Sums (&d)[PANELS], f32 upper, f32 lower) {
  struct ALIGNED(2 * sizeof(Stored)) Pair { Stored e[2]; };
  UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
    const int row = first + THREAD / 32 * 16 + EIGHT(i) * 8 + THREAD % 32 / 4;
    const f32 factor = EIGHT(i) ? lower : upper, a = d[i / 32][i % 32] * factor, b = d[i / 32][i % 32 + 1] * factor;
    if (row < to.count && COLUMN(i) < to.width) *(Pair*)(to.first + row * to.stride + COLUMN(i)) = {NARROW(a), NARROW(b)};
  }
}
)";

}  // namespace trestle::cuda
