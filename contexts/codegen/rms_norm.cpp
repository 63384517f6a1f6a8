// RMSNorm with each row held in registers, so that every large tensor crosses memory once.
#include "contexts/codegen/generator.h"
#include "contexts/codegen/text.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/norm.h"
#include "graph/ops/reduce.h"
#include "graph/scalar.h"

namespace trestle::codegen {
namespace {

/// Over [rows, width], with about `share` bytes of a row in each thread.
Tiling tileRows(const Operand& x, int64_t share, const Target& target) {
  const int64_t width = x.shape[-1];
  const int64_t bytes = byteSize(x.dtype, 1);
  const int64_t vector = std::min(16 / bytes, width & -width);
  const int64_t repeats = std::min<int64_t>(share / (vector * bytes), 4);
  Tiling tiling{.tile = {1, vector}};
  tiling.lanes =
      static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(divideUp(width / vector, repeats)), 512));
  tiling.rows = std::max(4 * target.warp / tiling.lanes, 1);
  tiling.repeats = static_cast<int>(divideUp(width / vector, tiling.lanes));
  return tiling;
}

/// A row too wide for registers is left to the op's definition, whose loops read it twice.
bool claimNorm(Call& call, const Target& target) {
  if (target.warp == 1 || target.threads < 512) return false;
  const Operand& x = call.outputs[0];
  const auto sameArithmetic = [&](const Operand& other) {
    return computeType(other.dtype) == computeType(x.dtype);
  };
  const Tiling tiling = tileRows(x, 64, target);
  if (tiling.repeats > 8 || byteSize(computeType(x.dtype), tiling.repeats * tiling.tile[1]) > 128 ||
      call.inputs[0].dtype != x.dtype || !std::ranges::all_of(call.inputs, sameArithmetic)) {
    return false;
  }
  for (Operand& input : call.inputs) input.require(allAxes(input.shape.size()));
  return true;
}

Routine generateForward(const Call& call, const Target& target, bool /*deterministic*/) {
  const Operand& x = call.inputs[0];
  const int64_t width = x.shape[-1];
  const auto access = [&](int argument, const Dims& strides) {
    const Operand& operand = argument < 2 ? call.inputs[argument] : call.outputs[argument - 2];
    return Access{operand.dtype, strides, operand.alignment, argument};
  };
  Nest nest;
  nest.shape = {x.shape.count() / width, width};
  nest.reduced = {0, 1};
  nest.inputs = {access(0, {width, 1}), access(1, {0, 1})};
  nest.outputs = {access(2, {width, 1}), access(3, {1, 0})};
  ExprBuilder builder;
  const Scalar value = builder.input(0, x.dtype);
  const Scalar gamma = builder.input(1, call.inputs[1].dtype);
  const Scalar squares = builder.reduce(Prim::add, value * value);
  const Scalar scale = 1 / sqrt((squares * (1 / static_cast<double>(width))) + call.attrs.real("epsilon"));
  nest.body = builder.finish({value * scale * gamma, scale}).expr;
  Routine routine(call);
  addStep(routine, nest, tileRows(x, 64, target), target);
  return routine;
}

// Blocks stay resident and go through the rows, so each thread keeps its columns of gamma, and its share of
// their gradient, in registers throughout. The shares are summed by a second launch.
constexpr std::string_view backwardText = R"(
#define EACH_VECTOR _Pragma("unroll") for (u32 r = 0, at = lane; r < REPEATS; ++r, at += LANES) if (at < VECTORS)
#define EACH_ELEMENT _Pragma("unroll") for (u32 i = 0; i < WIDTH; ++i)
const u32 lane = THREAD % LANES, slot = THREAD / LANES;
T gamma[REPEATS][WIDTH], share[REPEATS][WIDTH];
EACH_VECTOR EACH_ELEMENT {
  gamma[r][i] = WIDEN_GAMMA(((GLOBAL Gamma*)ARGUMENT(2))[at * WIDTH + i]);
  share[r][i] = 0;
}
SHARED T table[2][THREADS / WARP];
u32 side = 0;  // Alternating saves a second barrier.
for (u64 first = (u64)BLOCK * SLOTS; first < ROWS; first += BLOCKS * SLOTS, side ^= 1) {
  const bool active = first + slot < ROWS;
  const u64 row = active ? first + slot : 0;
  const T scale = active ? ((GLOBAL T*)ARGUMENT(3))[row] : 0;
  Vector dy[REPEATS], x[REPEATS];
  EACH_VECTOR {
    dy[r] = ((GLOBAL Vector*)ARGUMENT(0))[row * VECTORS + at];
    x[r] = ((GLOBAL Vector*)ARGUMENT(1))[row * VECTORS + at];
  }
  T total = 0;
  EACH_VECTOR EACH_ELEMENT {
    const T product = WIDEN(dy[r].e[i]) * WIDEN(x[r].e[i]);
    total += product * gamma[r][i];
    if (active) share[r][i] += product * scale;
  }
  _Pragma("unroll") for (u32 d = 1; d < LANES && d < WARP; d *= 2) total += SHUFFLE_XOR(total, d);
  if (LANES > WARP) {
    if (THREAD % WARP == 0) table[side][THREAD / WARP] = total;
    BARRIER();
    total = 0;
    _Pragma("unroll") for (int w = 0; w < LANES / WARP; ++w) total += table[side][slot * (LANES / WARP) + w];
  }
  const T slope = total * ((T)1 / (VECTORS * WIDTH)) * scale * scale;
  EACH_VECTOR {
    Vector dx;
    EACH_ELEMENT dx.e[i] = NARROW(scale * (WIDEN(dy[r].e[i]) * gamma[r][i] - WIDEN(x[r].e[i]) * slope));
    if (active) ((GLOBAL Vector*)ARGUMENT(4))[row * VECTORS + at] = dx;
  }
}
typedef struct ALIGNED(sizeof(Vector)) { T e[WIDTH]; } Shares;
EACH_VECTOR {
  Shares shares;
  EACH_ELEMENT shares.e[i] = share[r][i];
  ((GLOBAL Shares*)ARGUMENT(6))[((u64)BLOCK * SLOTS + slot) * VECTORS + at] = shares;
}
)";

Routine generateBackward(const Call& call, const Target& target, bool /*deterministic*/) {
  const Operand& x = call.inputs[1];
  const DType compute = computeType(x.dtype);
  const int64_t width = x.shape[-1];
  const int64_t rows = x.shape.count() / width;
  const Tiling tiling = tileRows(x, 64, target);
  const int64_t blocks =
      std::min<int64_t>(divideUp(rows, tiling.rows), target.processors * 512 / tiling.threads());

  Code code;
  code.line("typedef {} T; typedef {} Gamma; typedef {}x{} Vector;", toString(compute),
            toString(call.inputs[2].dtype), toString(x.dtype), tiling.tile[1]);
  code.line("#define WIDEN(v) {}\n#define WIDEN_GAMMA(v) {}\n#define NARROW(v) {}", widened("(v)", x.dtype),
            widened("(v)", call.inputs[2].dtype), narrowed("(v)", compute, x.dtype));
  code.line(
      "#define ROWS {}\nenum {{ VECTORS = {}, WIDTH = {}, LANES = {}, SLOTS = {}, REPEATS = {}, BLOCKS = {}, "
      "WARP = {} }};",
      rows, width / tiling.tile[1], tiling.tile[1], tiling.lanes, tiling.rows, tiling.repeats, blocks,
      target.warp);
  Routine routine(call);
  routine.steps.push_back({code.text + std::string(backwardText), blocks, tiling.threads()});

  const Operand shares = Operand::dense({compute, {blocks * tiling.rows, width}});
  routine.reserve(shares.bytes());
  const Attrs overRows{{"combine", static_cast<int64_t>(Prim::add)}, {"axes", Dims{0}}};
  Nest sum{Loop({&reduceOp, overRows, {shares}, {Operand::dense({compute, {1, width}})}})};
  sum.inputs[0].argument = routine.workspaceArgument();
  sum.outputs[0].argument = 5;
  sum.outputs[0].dtype = call.outputs[1].dtype;
  addStep(routine, sum, target);
  return routine;
}

}  // namespace

std::vector<Generator> rmsNormGenerators() {
  return {{&rmsNormOp, claimNorm, generateForward}, {&rmsNormGradOp, claimNorm, generateBackward}};
}

}  // namespace trestle::codegen
