// All that differs between GPU languages. A dialect's prelude defines:
//
//   f32 f64 i64 u64 i32 u32 i8 u8   scalar types; f16 and bf16 are their 16 bits
//   KERNEL                          the function's head, given ARGUMENTS and THREADS
//   ENTER()                         its first statement
//   ARGUMENT(i)                     an address, as GLOBAL char*
//   THREAD, BLOCK                   the thread's number in its block, and the block's
//   GLOBAL, SHARED, ALIGNED(n)      qualifiers
//   BARRIER(), FENCE()              within a block; for writes that other blocks will read
//   SHUFFLE_XOR(x, mask)            x of the thread whose number differs by that mask
//   COUNT_UP(p, last)               atomic: returns *p and adds 1, or sets it to 0 if it was `last`
//   ATOMIC_ADD(p, x), FRESH(p)      FRESH reads what another block has written
//   BITS_f32(u), BITS_f64(u)        the float with these bits
//   widen_T(x), narrow_T(x), round_T(x)   for T = f16 and bf16: to f32, from f32, and both
//   truncated(x)                    a float as an i64, as trestle::convert does it
#pragma once

#include <string_view>

#include "contexts/codegen/routine.h"

namespace trestle::codegen {

/// For NVRTC. It needs no header, and the kernel's one parameter is an array of the addresses.
extern const std::string_view cudaPrelude;

/// The whole text of a kernel named `run`.
std::string programText(std::string_view prelude, const Routine& routine, const Source& step);

}  // namespace trestle::codegen
