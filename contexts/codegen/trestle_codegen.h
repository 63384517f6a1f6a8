/* Trestle's kernel generator, for plugins whose devices compile a language like C. It writes fused maps and
 * reductions, products, pooling and indexing, and touches no device. The table is host->service("codegen").
 *
 * A program is the plugin's prelude, then `common`, then the text of any number of steps. The prelude
 * defines:
 *
 *   f32 f64 i64 u64 i32 u32 i8 u8   scalar types; f16 and bf16 are their 16 bits
 *   KERNEL                          the function's head; it may use ARGUMENTS and THREADS, which a step sets
 *   ENTER()                         its first statement
 *   ARGUMENT(i)                     an address, as GLOBAL char*; in "together", i is not a constant
 *   THREAD, BLOCK                   the thread's number in its block, and the block's
 *   GLOBAL, SHARED, ALIGNED(n)      qualifiers
 *   BARRIER()                       within a block
 *   FRESH(p)                        reads what another block has written
 *   BITS_f32(u), BITS_f64(u)        the float with these bits
 *   widen_T(x), narrow_T(x), round_T(x)   for T = f16 and bf16: to f32, from f32, and both
 *   truncated(x)                    a float as an i64, as TRESTLE_CAST does it
 *   sqrt, exp, pow and so on        C's functions, for both f32 and f64
 *
 * If the target's warp is more than 1:
 *   SHUFFLE_XOR(x, mask)            x of the thread whose number differs by that mask
 * If the target is coherent:
 *   FENCE()                         for writes that other blocks will read
 *   COUNT_UP(p, last)               atomic: returns *p and adds 1, or sets it to 0 if it was `last`
 *   ATOMIC_ADD(p, x)                for f32, f64, i64 and u32 */
#ifndef TRESTLE_CODEGEN_H
#define TRESTLE_CODEGEN_H

/* NOLINTBEGIN(modernize-*): this is C. */
#ifndef TRESTLE_PLUGIN_H
#include "trestle_plugin.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* What the generator needs to know about a device. */
typedef struct TrestleTarget {
  uint64_t size;
  int32_t processors; /* Multiprocessors, or cores. */
  /* The most that a block can have. Below 256, blocks have one thread and are tiled for a CPU. */
  int32_t threads;
  int32_t warp;      /* How many neighbouring threads SHUFFLE_XOR reaches: a power of two, or 1 without it. */
  int32_t coherent;  /* Not 0 if a block can read what another has written in the same launch. */
  int64_t arguments; /* How many addresses a kernel can take. */
  int64_t shared_bytes;
} TrestleTarget;

/* One launch of `blocks` blocks with `threads` threads each. */
typedef struct TrestleStep {
  const char* text;
  int64_t blocks;
  int64_t threads;
} TrestleStep;

/* The launches that carry out one call, in order. All take the same addresses: the call's inputs, its
 * outputs, the workspace, and the counters. */
typedef struct TrestleRoutine {
  uint64_t size;
  const char* name;
  const TrestleStep* steps;
  int64_t step_count;
  int64_t workspace_bytes;
  /* How many u32 it needs that are zero before its first run; none unless the target is coherent. */
  int64_t counters;
} TrestleRoutine;

typedef struct TrestleGenerated {
  const char* op;
  uint64_t flags; /* For its TrestleRule. */
} TrestleGenerated;

/* Any thread may call these. A call must be one that the host gave to the plugin. */
typedef struct TrestleCodegen {
  uint64_t size;
  /* The ops that it generates, the core ones among them. Later releases may have more. */
  const TrestleGenerated* ops;
  int64_t op_count;
  const char* common;

  /* As TrestleRule's. It declines any op that is not in `ops`. */
  int32_t (*claim)(const TrestleTarget* target, TrestleCall* call);
  /* For a call that `claim` accepted. The routine lasts until `destroy`. */
  TrestleStatus (*generate)(const TrestleTarget* target, const TrestleOptions* options,
                            const TrestleCall* call, const TrestleRoutine** routine, TrestleError* error);
  void (*destroy)(const TrestleRoutine* routine);

  /* The cache on disk, for compiled programs. The key must say everything that the value depends on.
   * `load` passes an intact entry to `found`, if there is one. Neither can fail. */
  void (*load)(const char* key, void (*found)(void* user, const void* value, int64_t bytes), void* user);
  void (*store)(const char* key, const void* value, int64_t bytes);
} TrestleCodegen;

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
