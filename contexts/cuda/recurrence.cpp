// A cluster of blocks takes a few rows through every step. Each block owns 32 units and keeps their columns
// of each matrix in registers, so a step touches no weights in memory. Warp r works out row r of those units,
// with the states in its registers too, and sends the next left operand straight to the shared memory of
// every block.
#include "contexts/cuda/recurrence.h"

#include "contexts/codegen/text.h"
#include "graph/error.h"
#include "graph/lists.h"
#include "graph/ops/recurrence.h"

namespace trestle::cuda {
namespace {

constexpr int64_t warps = 8;
constexpr int64_t lanes = 32;
/// Of the 255 that a thread can have.
constexpr int64_t weightRegisters = 160;

constexpr std::string_view opening = R"(
SHARED u64 flags[STAGES * 2];
const int lane = THREAD % 32, warp = THREAD / 32, rank = BLOCK % CLUSTER, unit = rank * 32 + lane;
const i64 row = (i64)(BLOCK / CLUSTER) * ROWS + warp;
const bool live = warp < ROWS && row < ALL_ROWS && unit < UNITS;
const auto shared = [](const void* p) { return (u32)__cvta_generic_to_shared(p); };
if (THREAD < STAGES * 2) asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" :: "r"(shared(flags + THREAD)) : "memory");
asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
)";

// The left operand comes in chunks of 32: one for each of its blocks of units and each block of the cluster.
// A warp multiplies PER of them for one block of the product, and the shares are added up through `partial`.
// `left` has two halves, as a block can be one step ahead of another but no more. Sending to it is slower
// if it does not start at a whole line. `partial` has two as well, since a warp that sends nothing may still
// be reading it when the next step starts.
constexpr std::string_view stageText = R"(
constexpr int CHUNKS = LEFTS * CLUSTER, PER = (CHUNKS + SPLIT - 1) / SPLIT, PIECES = 2 * sizeof(T);
SHARED ALIGNED(128) T left[2][CHUNKS][ROWS][32], staged[ROWS][LEFTS][32];
SHARED f32 partial[2][PRODUCTS * SPLIT][ROWS][36];
u64* const arrived = flags + STAGE * 2;
const int firstChunk = warp % SPLIT * PER;
const bool multiplies = warp < PRODUCTS * SPLIT;

const auto weight = [&](int chunk, int k, int column) -> T {
  k += chunk % CLUSTER * 32;
  column += rank * 32;
  if (!multiplies || chunk >= CHUNKS || k >= UNITS || column >= UNITS) return 0;
  return ((const T*)ARGUMENT(STAGE))[(chunk / CLUSTER * UNITS + k) * DEPTH_STRIDE + (warp / SPLIT * UNITS + column) * COLUMN_STRIDE];
};
const auto send = [&](int half, const T (&values)[LEFTS]) {
  // Units and rows that do not exist must send zeros: what they hold may have become NaN.
#pragma unroll
  for (int block = 0; block < LEFTS; ++block) (CLUSTER == 1 ? left[half][block][warp] : staged[warp][block])[lane] = live ? values[block] : 0;
  if (CLUSTER == 1) return;  // st.async needs a cluster of two or more.
  __syncwarp();
#pragma unroll
  for (int n = lane; n < LEFTS * PIECES * CLUSTER; n += 32) {
    const int piece = n % PIECES, block = n / PIECES % LEFTS;
    const u32x4 v = ((const u32x4*)staged[warp][block])[piece];
    asm volatile("{ .reg .u32 to, flag; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 flag, %1, %2;"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [flag]; }"
                 :: "r"(shared(left[half][block * CLUSTER + rank][warp]) + 16 * piece), "r"(shared(arrived + half)),
                    "r"(n / (PIECES * LEFTS)), "r"(v.e[0]), "r"(v.e[1]), "r"(v.e[2]), "r"(v.e[3]) : "memory");
  }
};
const auto receive = [&](int i) {
  if (CLUSTER == 1) { BARRIER(); return; }
  const u32 flag = shared(arrived + i % 2);
  if (THREAD == 0) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(flag), "r"((u32)sizeof left[0]) : "memory");
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
               :: "r"(flag), "r"(i / 2 % 2) : "memory");
};
const auto product = [&](int half, int block) {
  f32 sum = partial[half][block * SPLIT][warp % ROWS][lane];
#pragma unroll
  for (int share = 1; share < SPLIT; ++share) sum += partial[half][block * SPLIT + share][warp % ROWS][lane];
  return sum;
};
)";

// The matrix is the instruction's left operand, so that rows take its narrow side. The order of the terms is
// free, and is the one in which a thread reads 16 bytes at once.
constexpr std::string_view onMatrixUnits = R"(
u32 w[PER][4][4];
#pragma unroll
for (int n = 0; n < PER * 16; ++n) {
  const int k = lane % 4 * 8 + (n & 4) + (n & 2), column = (n & 8) * 2 + (n & 1) * 8 + lane / 4;
  w[n / 16][n / 4 % 4][n % 4] = weight(firstChunk + n / 16, k, column) | (u32)weight(firstChunk + n / 16, k + 1, column) << 16;
}
const auto multiply = [&](int half) {
  f32 sums[4][4] = {};
#pragma unroll
  for (int n = 0; n < PER; ++n) {
    if (CHUNKS % SPLIT != 0 && firstChunk + n >= CHUNKS) break;
    const u32x4 x = ((const u32x4*)left[half][firstChunk + n][lane / 4 % ROWS])[lane % 4];
#pragma unroll
    for (int m = 0; m < 4; ++m)
      asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[m][0]), "+f"(sums[m][1]), "+f"(sums[m][2]), "+f"(sums[m][3])
          : "r"(w[n][m][0]), "r"(w[n][m][1]), "r"(w[n][m][2]), "r"(w[n][m][3]), "r"(x.e[m % 2 * 2]), "r"(x.e[m % 2 * 2 + 1]));
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const int r = lane % 4 * 2 + n % 2;
    if (r < ROWS) partial[half][warp][r][n / 2 * 8 + lane / 4] = sums[n / 4 * 2][n % 4] + sums[n / 4 * 2 + 1][n % 4];
  }
};
)";

constexpr std::string_view inSinglePrecision = R"(
f32 w[PER * 32];
#pragma unroll
for (int n = 0; n < PER * 32; ++n) w[n] = weight(firstChunk + n / 32, n % 32, lane);
const auto multiply = [&](int half) {
  f32 sums[ROWS][2] = {};
#pragma unroll
  for (int n = 0; n < PER * 8; ++n) {
    if (CHUNKS % SPLIT != 0 && firstChunk + n / 8 >= CHUNKS) break;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const f32x4 x = ((const f32x4*)left[half][firstChunk + n / 8][r])[n % 8];
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[r][k % 2] += w[n * 4 + k] * x.e[k];
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) partial[half][warp][r][lane] = sums[r][0] + sums[r][1];
};
)";

/// One of the products of a step.
struct Stage {
  /// Blocks of units in the left operand and in the product.
  int64_t lefts;
  int64_t products;
  /// How many warps share a block of the product.
  int64_t split;
};

struct Shape {
  Shape(const Call& call, const codegen::Target& target)
      : units(call.attrs.integer("units")),
        cluster(divideUp(units, lanes)),
        allRows(call.outputs[0].shape[0]) {
    const int64_t chunkBytes = byteSize(call.inputs[0].dtype, lanes);
    for (const Operand& matrix : part(call.inputs, 0, call.attrs.integer("stages"))) {
      const int64_t lefts = matrix.shape[0] / units;
      const int64_t products = matrix.shape[1] / units;
      stages.push_back({lefts, products, std::clamp<int64_t>(warps / products, 1, lefts * cluster)});
      registers += divideUp(lefts * cluster, stages.back().split) * chunkBytes / 4;
      sharedPerRow += ((2 * cluster + 1) * lefts * chunkBytes) + (2 * warps * 36 * 4);
    }
    // Fewer rows make a step shorter, as long as all clusters run at once. Not every processor can join one.
    const int64_t clusters = std::max<int64_t>(target.processors / 2 / cluster, 1);
    while (rows < warps && divideUp(allRows, rows) > clusters && sharedBytes(2 * rows) <= target.sharedBytes)
      rows *= 2;
  }

  /// With room for the flags and for alignment.
  int64_t sharedBytes(int64_t forRows) const { return (forRows * sharedPerRow) + (std::ssize(stages) * 256); }

  int64_t units;
  int64_t cluster;
  int64_t allRows;
  std::vector<Stage> stages;
  /// For the weights.
  int64_t registers = 0;
  int64_t sharedPerRow = 0;
  int64_t rows = 1;
};

class Writer {
 public:
  Writer(const Call& call, const Shape& shape)
      : call_(call),
        shape_(shape),
        inputs_(blocksOf(call.inputs, shape.units)),
        outputs_(blocksOf(call.outputs, shape.units)),
        body_(call.attrs.expr("body")),
        products_(blocksOf(part(call.inputs, 0, shape.stages.size()), shape.units).size()),
        carried_(products_ +
                 blocksOf(part(call.outputs, 0, call.attrs.integer("states")), shape.units).size()) {}

  std::string write() {
    code_.line("typedef {0} T;\n#define TYPE \"{0}\"", toString(call_.inputs[0].dtype));
    code_.line("constexpr int UNITS = {}, CLUSTER = {}, ROWS = {}, STEPS = {}, STAGES = {};", shape_.units,
               shape_.cluster, shape_.rows, call_.attrs.integer("steps"), shape_.stages.size());
    code_.line("constexpr i64 ALL_ROWS = {};", shape_.allRows);
    code_.line("const auto stepOf = [](int i) -> i64 {{ return {}; }};",
               call_.attrs.integer("reverse") != 0 ? "STEPS - 1 - i" : "i");
    code_.text += opening;
    for (size_t stage = 0; stage < shape_.stages.size(); ++stage) openStage(stage);

    // `held` is each input as it is stored: a state, or a sequence's element that was loaded a step ahead.
    for (size_t n = products_; n < inputs_.size(); ++n)
      code_.line("{} held{} = live ? {} : 0;", toString(dtypeOf(n)), n, input(n, "0"));
    code_.line("asm volatile(\"barrier.cluster.wait;\" ::: \"memory\");");
    code_.line("if (warp < ROWS) send0(0, {});", heldBy(0));
    code_.open("for (int i = 0; i < STEPS; ++i)");
    step();
    code_.close();
    for (size_t n = products_; n < carried_; ++n)
      code_.line("if (live) {} = held{};", output(n - products_), n);
    for (size_t stage = 0; stage < shape_.stages.size(); ++stage) code_.close();
    return code_.text;
  }

 private:
  /// Its scope hides the names of the stage before, but for those that end in a number.
  void openStage(size_t number) {
    const Stage& stage = shape_.stages[number];
    const Operand& matrix = call_.inputs[number];
    code_.open("");
    code_.line("constexpr int STAGE = {}, LEFTS = {}, PRODUCTS = {}, SPLIT = {};", number, stage.lefts,
               stage.products, stage.split);
    code_.line("constexpr i64 DEPTH_STRIDE = {}, COLUMN_STRIDE = {};", matrix.strides[0], matrix.strides[1]);
    code_.text += stageText;
    code_.text += matrix.dtype == DType::f32 ? inSinglePrecision : onMatrixUnits;
    code_.line(
        "const auto& send{0} = send;\nconst auto& product{0} = product;\n"
        "const auto work{0} = [&](int i) {{ receive(i); if (multiplies) multiply(i % 2); BARRIER(); }};",
        number);
  }

  DType dtypeOf(size_t input) const { return call_.inputs[inputs_[input].operand].dtype; }

  static std::string element(size_t argument, const Operand& operand, int64_t column, std::string_view step) {
    const Dims strides = broadcastStrides(operand.shape, operand.strides, operand.shape);
    return fmt::format("(({}*)ARGUMENT({}))[stepOf({}) * {} + row * {} + (i64)(unit + {}) * {}]",
                       toString(operand.dtype), argument, step, strides.size() == 3 ? strides[0] : 0,
                       strides[-2], column, strides[-1]);
  }
  std::string input(size_t n, std::string_view step) const {
    return element(inputs_[n].operand, call_.inputs[inputs_[n].operand], inputs_[n].column, step);
  }
  std::string output(size_t n, std::string_view step = "0") const {
    return element(call_.inputs.size() + outputs_[n].operand, call_.outputs[outputs_[n].operand],
                   outputs_[n].column, step);
  }

  /// The list of a state's blocks.
  std::string heldBy(size_t state) const {
    std::vector<std::string> names;
    for (size_t n = products_; n < carried_; ++n) {
      if (outputs_[n - products_].operand == state) names.push_back(fmt::format("held{}", n));
    }
    return "{" + join(names) + "}";
  }

  void step() {
    std::vector<std::string> loaded(inputs_.size());
    for (size_t n = products_; n < inputs_.size(); ++n)
      loaded[n] = code_.define("f32", codegen::widened(fmt::format("held{}", n), dtypeOf(n)));
    code_.open("if (live && i + 1 < STEPS)");
    for (size_t n = carried_; n < inputs_.size(); ++n) {
      if (call_.inputs[inputs_[n].operand].shape[0] > 1) code_.line("held{} = {};", n, input(n, "i + 1"));
    }
    code_.close();

    std::vector<std::string> values(body_.code.size());
    const auto result = [&](size_t n) {
      return codegen::narrowed(values[body_.results[n]], DType::f32,
                               call_.outputs[outputs_[n].operand].dtype);
    };
    for (size_t stage = 0; stage < shape_.stages.size(); ++stage) {
      const bool last = stage + 1 == shape_.stages.size();
      code_.line("work{}(i);{}", stage, last ? "\nif (warp >= ROWS) continue;" : "");
      for (size_t n = 0; n < products_; ++n) {
        if (inputs_[n].operand == stage)
          loaded[n] = code_.define(
              "f32", fmt::format("product{}(i % 2, {})", stage, inputs_[n].column / shape_.units));
      }
      evaluate(loaded, values);
      for (size_t n = 0; n < carried_ - products_; ++n) {
        if (last || outputs_[n].operand == stage + 1) code_.line("held{} = {};", products_ + n, result(n));
      }
      if (!last) code_.line("if (warp < ROWS) send{}(i % 2, {});", stage + 1, heldBy(stage + 1));
    }
    code_.line("if (i + 1 < STEPS) send0((i + 1) % 2, {});", heldBy(0));
    for (size_t n = carried_ - products_; n < outputs_.size(); ++n)
      code_.line("if (live) {} = {};", output(n, "i"), result(n));
  }

  /// Names the value of each instruction that follows from the inputs that are loaded so far.
  void evaluate(const std::vector<std::string>& loaded, std::vector<std::string>& values) {
    for (size_t n = 0; n < values.size(); ++n) {
      const Instr& instr = body_.code[n];
      std::array<std::string, 3> args;
      for (int a = 0; a < instr.arity(); ++a) args[a] = values[instr.args[a]];
      if (instr.prim == Prim::input) {
        values[n] = loaded[instr.immediate.integer];
      } else if (std::none_of(args.begin(), args.begin() + instr.arity(), std::mem_fn(&std::string::empty))) {
        values[n] = code_.define("f32", codegen::instructionText(body_, instr, args));
      }
    }
  }

  const Call& call_;
  const Shape& shape_;
  std::vector<Block> inputs_;
  std::vector<Block> outputs_;
  const Expr& body_;
  /// The body's inputs from products end here, and those from states here.
  size_t products_;
  size_t carried_;
  codegen::Code code_;
};

}  // namespace

std::optional<codegen::Routine> generateRecurrence(const Call& call, const codegen::Target& target) {
  const Shape shape(call, target);
  const bool single = std::ranges::all_of(call.attrs.expr("body").code,
                                          [](const Instr& instr) { return instr.type == DType::f32; }) &&
                      std::ranges::count(call.inputs, DType::f64, &Operand::dtype) == 0;
  const int64_t blocks = divideUp(shape.allRows, shape.rows) * shape.cluster;
  if (!single || shape.cluster > target.cluster ||
      std::ranges::max(shape.stages, {}, &Stage::products).products > warps ||
      shape.registers > weightRegisters || shape.sharedBytes(shape.rows) > target.sharedBytes ||
      std::max(blocks, call.attrs.integer("steps")) >= INT32_MAX) {
    return std::nullopt;
  }
  codegen::Routine routine(call);
  routine.name += "_on_chip";
  routine.steps.push_back(
      {Writer(call, shape).write(), blocks, warps * lanes, static_cast<int>(shape.cluster)});
  return routine;
}

}  // namespace trestle::cuda
