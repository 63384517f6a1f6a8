// The operations that a loop's program is made of. Each works on a tile: a short flat array.
#pragma once

#include "graph/expr.h"

namespace trestle::cpu {

/// Arithmetic runs over whole blocks of this many elements. Lanes past a tile's end are computed and ignored.
constexpr int64_t blockLength = 32;

struct Argument {
  const void* data;
  /// Elements from one block to the next: 0 for a value that is the same all over the tile.
  int64_t step;
};

/// Where a tile's elements lie in a tensor: in runs of one length and stride.
struct Runs {
  /// In elements, from the tile's first.
  std::vector<int64_t> starts;
  int64_t length = 1;
  int64_t stride = 0;

  bool isContiguous() const { return starts.size() == 1 && (stride == 1 || length == 1); }
};

/// `out` may be an argument's own memory.
using Compute = void (*)(void* out, const Argument* arguments, int64_t count);
using Move = void (*)(void* to, const void* from, const Runs& runs, int64_t count);

constexpr int64_t panelRows = 16;
using Transposition = void (*)(void* to, int64_t pitch, const void* from, int64_t stride, int64_t rows,
                               int64_t count);

/// A sum of floats may have `factors` to multiply its values by. Otherwise they are null.
struct Reducer {
  /// totals[i] = combine(totals[i], values[i]), for exactly `count` elements.
  void (*accumulate)(void* totals, const void* values, int64_t count);
  /// Each element of out[rows, width] becomes the combination of its row, or column, of `values`.
  /// Unless it `spreads`, out is [rows].
  void (*acrossRows)(void* out, const void* values, const void* factors, int64_t rows, int64_t width,
                     bool spreads);
  void (*acrossColumns)(void* out, const void* values, int64_t rows, int64_t width);
  /// Combines each of the values into any one of a block of totals.
  void (*condense)(void* totals, const void* values, const void* factors, int64_t count);
};

/// Combines each column of values[rows, width] into its total, straight from the tensor and several rows at a
/// time. A sum may have a factor for each row.
struct Rows {
  const void* first;
  /// In elements.
  int64_t pitch;
};
using Descent = void (*)(void* totals, Rows values, Rows factors, int64_t rows, int64_t width);

/// Two or more primitives in one sweep.
enum class Pair : uint8_t {
  multiplyAdd,       ///< a * b + c
  multiplySubtract,  ///< a * b - c
  subtractProduct,   ///< c - a * b
  selectLess,        ///< a < b ? c : d
  selectLessEqual,   ///< a <= b ? c : d
  sign,              ///< The three selects that give the sign of a
  gelu,              ///< Of a; see contexts/cpu/gelu.h
  shiftXor,          ///< (a >> b) ^ c, in u32: half of a hash
};
constexpr int mostArguments = 4;

/// Look-ups for one instruction set.
struct Primitives {
  Compute (*formula)(Prim prim, DType type);
  /// For f32, unless it says otherwise.
  Compute (*pair)(Pair pair);
  /// One of the two is a compute type, unless they are equal.
  Compute (*conversion)(DType from, DType to);
  Reducer (*reducer)(Prim combine, DType type);
  /// For f32, f64 or bf16.
  Descent (*descent)(Prim combine, DType dtype, bool multiplies);
  /// From a tensor to a tile, and back. A run with a stride of 0 is stored once.
  Move (*gather)(DType dtype);
  Move (*scatter)(DType dtype);
  /// Gathers up to panelRows tiles of one run each, which start at neighbouring elements, to `pitch` apart.
  Transposition (*transposition)(DType dtype);
  /// Lists where a full tile's elements lie, if it starts at `first`.
  void (*enumerate)(int64_t* to, int64_t first, const Runs& runs);
};

/// The best that this processor runs.
const Primitives& tilePrimitives();

}  // namespace trestle::cpu
