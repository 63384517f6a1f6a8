#include "contexts/codegen/dialect.h"

#include <fmt/core.h>

namespace trestle::codegen {

const std::string_view cudaPrelude = R"cuda(
typedef float f32; typedef double f64; typedef long long i64; typedef unsigned long long u64;
typedef int i32; typedef unsigned u32; typedef signed char i8; typedef unsigned char u8;
typedef unsigned short f16; typedef unsigned short bf16;
struct Arguments { char* at[ARGUMENTS]; };
#if MATRICES
struct __align__(64) TensorMap { u64 opaque[16]; };
struct TensorMaps { TensorMap at[MATRICES]; };
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) run(const __grid_constant__ Arguments arguments, const __grid_constant__ TensorMaps maps)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments arguments)
#endif
// For a kernel that knows how many of its blocks a multiprocessor should hold, and so the registers of each.
#define KERNEL_FOR(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks) run(const __grid_constant__ Arguments arguments)
#if __CUDA_ARCH__ >= 900
// The kernel may have been started before those it depends on have ended, and lets the next do the same.
#define ENTER() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define ENTER()
#endif
#define INLINE static __device__ __forceinline__
INLINE char* inGlobalMemory(char* p) { __builtin_assume(__isGlobal(p)); return p; }
#define ARGUMENT(i) inGlobalMemory(arguments.at[i])
#define THREAD threadIdx.x
#define BLOCK blockIdx.x
#define GLOBAL
#define SHARED __shared__
#define ALIGNED(n) __align__(n)
#define BARRIER() __syncthreads()
#define FENCE() asm volatile("fence.acq_rel.gpu;" ::: "memory")
#define SHUFFLE_XOR(x, mask) __shfl_xor_sync(0xffffffffu, x, mask)
#define COUNT_UP(p, last) atomicInc(p, last)
INLINE void atomicAdd(i64* p, i64 x) { atomicAdd((u64*)p, (u64)x); }
#define ATOMIC_ADD(p, x) atomicAdd(p, x)
#define FRESH(p) __ldcg(p)
#define BITS_f32(u) __uint_as_float(u)
#define BITS_f64(u) __longlong_as_double(u)
INLINE f32 widen_bf16(bf16 x) { return __uint_as_float((u32)x << 16); }
INLINE f32 round_bf16(f32 x) {
  u32 u = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(u) : "f"(x), "f"(0.f));  // Faster than converting one alone.
#else
  u = (x != x ? 0x7fff0000u : u + 0x7fffu + ((u >> 16) & 1u)) & 0xffff0000u;
#endif
  return __uint_as_float(u);
}
INLINE bf16 narrow_bf16(f32 x) { return (bf16)(__float_as_uint(round_bf16(x)) >> 16); }
INLINE f32 widen_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE f16 narrow_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE f32 round_f16(f32 x) { return widen_f16(narrow_f16(x)); }
// The built-in forms call a slow routine for zeros and subnormals, which fill an optimizer's moments. These
// take an estimate and one step of Newton's method, which is at most two last places off. Whole results of
// normal numbers are exact.
INLINE f32 refined(f32 estimate, f32 rest, f32 slope) {
  f32 inverse; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(slope));
  const f32 better = fmaf(rest, inverse, estimate);
  return rest != 0 && fabsf(better) < BITS_f32(0x7f800000) ? better : estimate;
}
INLINE f32 quotientOf(f32 a, f32 b) { f32 q; asm("div.full.f32 %0, %1, %2;" : "=f"(q) : "f"(a), "f"(b)); return refined(q, fmaf(-b, q, a), b); }
INLINE f32 rootOf(f32 a) { f32 s; asm("sqrt.approx.f32 %0, %1;" : "=f"(s) : "f"(a)); return refined(s, fmaf(-s, s, a), 2 * s); }
#define DIVIDE_f32(a, b) quotientOf(a, b)
#define SQRT_f32(a) rootOf(a)
INLINE f32 inverseOf(f32 a) { f32 y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(a)); return y; }
// Two last places off, and 0 in place of subnormals.
INLINE f32 twoTo(f32 a) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(a)); return y; }
INLINE f32 quickExp(f32 a) { return twoTo(a * 1.44269504f); }
INLINE f64 quickExp(f64 a) { return exp(a); }
INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }
#define SIGMOID_f32(a) inverseOf(1 + exp(-a))
#if __CUDA_ARCH__ >= 800
INLINE f32 largerOf(f32 a, f32 b) { f32 y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#define MAXIMUM_f32(a, b) largerOf(a, b)
#define WORD(T) INLINE u32 word_##T(f32 a, f32 b) { u32 y; asm("cvt.rn." #T "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a)); return y; }
WORD(f16) WORD(bf16)
#endif
#if __CUDA_ARCH__ >= 890
// The instruction saturates. Past `limit` the types themselves give a NaN or an infinity.
#define FP8(T, name, limit, beyond) \
  typedef u8 T; \
  INLINE f16 pair_##T(f32 a, f32 b) { f16 y; asm("cvt.rn.satfinite." name "x2.f32 %0, %1, %2;" : "=h"(y) : "f"(b), "f"(a)); return y; } \
  INLINE u32 word_##T(f32 a, f32 b, f32 c, f32 d) { u32 y; asm("mov.b32 %0, {%1, %2};" : "=r"(y) : "h"(pair_##T(a, b)), "h"(pair_##T(c, d))); return y; } \
  INLINE T narrow_##T(f32 x) { return pair_##T(x, 0) + (fabsf(x) beyond limit); } \
  INLINE f32 widen_##T(T x) { u32 y; asm("cvt.rn.f16x2." name "x2 %0, %1;" : "=r"(y) : "h"((f16)x)); return widen_f16((f16)y); } \
  INLINE f32 round_##T(f32 x) { return widen_##T(narrow_##T(x)); }
FP8(f8e4m3, "e4m3", 464, >) FP8(f8e5m2, "e5m2", 61440, >=)
#define MORE_VECTORS TO_8(f8e4m3) TO_8(f8e5m2)
#endif
template <class T> INLINE i64 truncated(T x) { return x != x ? 0 : (i64)x; }
)cuda";

const char* const commonText =
    "#define VECTOR(T, n) typedef struct ALIGNED(sizeof(T) * n) { T e[n]; } T##x##n;\n"
    "#define ELEMENTS(T, p) *(GLOBAL T*)(p)\n"
    "#ifndef DIVIDE_f32\n#define DIVIDE_f32(a, b) ((a) / (b))\n#define SQRT_f32(a) sqrt(a)\n#endif\n"
    "#ifndef SIGMOID_f32\n#define SIGMOID_f32(a) (1 / (1 + exp(-a)))\n#endif\n"
    "#ifndef MAXIMUM_f32\n#define MAXIMUM_f32(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))\n#endif\n"
    "#define TO_2(T) VECTOR(T, 1) VECTOR(T, 2)\n"
    "#define TO_4(T) TO_2(T) VECTOR(T, 4)\n"
    "#define TO_8(T) TO_4(T) VECTOR(T, 8)\n"
    "TO_2(f64) TO_2(i64) TO_4(f32) TO_4(i32) TO_4(u32) TO_8(f16) TO_8(bf16) TO_8(i8) TO_8(u8)\n"
    "#ifdef MORE_VECTORS\nMORE_VECTORS\n#endif\n";

std::string kernelText(const Routine& routine, const Source& step) {
  return fmt::format(
      "#undef THREADS\n#define THREADS {}\n#undef ARGUMENTS\n#define ARGUMENTS {}\n{}KERNEL "
      "{{\nENTER();\n{}}}\n",
      step.threads, routine.arguments(), step.functions, step.body);
}

std::string programText(std::string_view prelude, const Routine& routine, const Source& step) {
  return fmt::format("#define ARGUMENTS {}\n#define MATRICES {}\n{}{}{}", routine.arguments(),
                     step.matrices.size(), prelude, commonText, kernelText(routine, step));
}

}  // namespace trestle::codegen
