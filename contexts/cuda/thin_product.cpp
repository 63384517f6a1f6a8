// A block stays for the whole product, and takes tiles of the matrices' rows in turn. Their bytes go through
// a ring in shared memory as they are stored, and are decoded on the way to the matrix units. A warp has 16
// of the rows and a slice of the sum. The ring is filled while the kernels before this one still run.
#include "contexts/cuda/thin_product.h"

#include <fmt/format.h>

#include "contexts/cuda/parts.h"
#include "contexts/cuda/quantized.h"
#include "contexts/cuda/warp_product.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"

namespace trestle::cuda {
namespace {

/// The rows of a warp, and the columns that it takes at a time.
constexpr int64_t warpRows = 16;
constexpr int64_t chunk = 32;

constexpr std::string_view functions = R"(
// One product's rows in a tile.
struct Rows { const u8* first; u32 pitch, format, count, column, blockShift, blockBytes; };
// Each row lands as far past a multiple of 16 as it starts. It has at most UNITS of 16 bytes.
template <u32 COUNT, u32 UNITS, bool SKEWS>
INLINE void copyRows(u8* to, u32 toPitch, const u8* from, u32 pitch, u32 valid, u32 bytes) {
  const u32 line = (u32)__cvta_generic_to_shared(to);
#pragma unroll 8
  for (u32 i = 0; i < (COUNT * UNITS + THREADS - 1) / THREADS; ++i) {
    const u32 row = (THREAD + i * THREADS) / UNITS, at = (THREAD + i * THREADS) % UNITS * 16;
    const u32 skew = SKEWS ? ((u32)(u64)from + row * pitch) % 16 : 0;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
                 :: "r"(line + row * toPitch + at), "l"(from + (i32)(row * pitch + at - skew)), "r"(SKEWS ? min(skew + bytes - at, 16u) : 16u),
                    "r"((u32)(row < valid && at < skew + bytes)) : "memory");
  }
}
// Left to itself the compiler saves registers for blocks that shared memory has no room for.
#undef KERNEL
#define KERNEL KERNEL_FOR(BOUND)
#define COMMIT() asm volatile("cp.async.commit_group;" ::: "memory")
)";

constexpr std::string_view opening = R"(
LET_NEXT_START();
extern __shared__ __align__(16) u8 ring[];
u8* const resident = ring + STAGES * STAGE_BYTES;
f32* const partials = (f32*)(resident + (RESIDENT ? M * X_PITCH : 0));
const u32 warp = THREAD / 32, g = THREAD % 32 / 4, t = THREAD % 4;
const u32 turns = (TILES - BLOCK + BLOCKS - 1) / BLOCKS * STEPS;
const auto fetchRows = [&](u32 turn) {
  const u32 k = turn % STEPS * SPAN;
#pragma unroll
  for (u32 product = 0; product < PRODUCTS; ++product) {
    const Rows rows = rowsOf(arguments, product, BLOCK + turn / STEPS * BLOCKS);
    copyRows<ROWS, SKEWED ? PITCH / 16 : ROW_BYTES / 16, SKEWED>(ring + turn % STAGES * STAGE_BYTES + product * ROWS * PITCH, PITCH, rows.first + (k >> rows.blockShift) * rows.blockBytes,
             rows.pitch, rows.count, (min(K - k, SPAN) >> rows.blockShift) * rows.blockBytes);
  }
};
const auto fetchInput = [&](u32 turn) {
  const u32 k = turn % STEPS * SPAN;
  if (!RESIDENT) copyRows<M, SPAN * sizeof(T) / 16, false>(ring + turn % STAGES * STAGE_BYTES + PRODUCTS * ROWS * PITCH, X_PITCH, INPUT + k * sizeof(T), K * sizeof(T), M, min(K - k, SPAN) * sizeof(T));
};
if (!STEADY) AWAIT();
for (u32 turn = 0; turn < STAGES; ++turn) {
  if (turn < turns) fetchRows(turn);
  if (RESIDENT) COMMIT();
}
)";

constexpr std::string_view afterWaiting = R"(
AWAIT();
constexpr u32 UNITS = K * sizeof(T) / 16;
#pragma unroll
for (u32 i = 0; i < (RESIDENT && !FED ? M * UNITS : 0); i += THREADS) {
  const u32 unit = min(i + THREAD, M * UNITS - 1);
  ((uint4*)(resident + unit / UNITS * X_PITCH))[unit % UNITS] = ((const uint4*)INPUT)[unit];
}
for (u32 turn = 0; !RESIDENT && turn < STAGES; ++turn) {
  if (turn < turns) fetchInput(turn);
  COMMIT();
}
)";

// Rows past a matrix's end hold whatever was there, and give sums that nothing stores.
// A lane has 8 neighbouring columns of rows g and g + 8. The matrix units take them in another order, but in
// the same one for both factors.
constexpr std::string_view multiplying = R"(
const u32 subtile = warp % SUBTILES, firstRow = subtile * 16 % ROWS + g;
const Rows own = rowsOf(arguments, subtile * 16 / ROWS, tile);
f32 sums[MATRIX_UNITS ? (M + 7) / 8 : M][4] = {};
for (u32 step = 0; step < STEPS; ++step, ++turn) {
  asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 1) : "memory");
  __syncthreads();
  const u8* const stage = ring + turn % STAGES * STAGE_BYTES;
  const u8* const x = RESIDENT ? resident + step * SPAN * sizeof(T) : stage + PRODUCTS * ROWS * PITCH;
  const u8* rows[2];
#pragma unroll
  for (u32 i = 0; i < 2; ++i) {
    const u64 start = (u64)own.first + (firstRow + 8 * i) * own.pitch + (step * SPAN >> own.blockShift) * own.blockBytes;
    rows[i] = stage + (subtile * 16 + g + 8 * i) * PITCH + (SKEWED ? start % 16 : 0);
  }
#pragma unroll 4
  for (u32 first = warp / SUBTILES * 32; first < min(K - step * SPAN, SPAN); first += SLICES * 32) {
    const u32 k = first + t * 8;
    f32 w[2][8];
#if MATRIX_UNITS
    uint4 a[2];
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      if (own.format == IN_T) {
        a[i] = ((const uint4*)rows[i])[k / 8];
      } else {
        eight(own.format, rows[i], k, w[i]);
        a[i] = {WORD_T(w[i][0], w[i][1]), WORD_T(w[i][2], w[i][3]), WORD_T(w[i][4], w[i][5]), WORD_T(w[i][6], w[i][7])};
      }
    }
#pragma unroll
    for (u32 n = 0; n < (M + 7) / 8; ++n) {
      const uint4 b = ((const uint4*)(x + min(n * 8 + g, M - 1) * X_PITCH))[k / 8];
      multiply(sums[n], a[0].x, a[1].x, a[0].y, a[1].y, b.x, b.y);
      multiply(sums[n], a[0].z, a[1].z, a[0].w, a[1].w, b.z, b.w);
    }
#else
    eight(own.format, rows[0], k, w[0]);
    eight(own.format, rows[1], k, w[1]);
#pragma unroll
    for (u32 m = 0; m < M; ++m) {
      f32 b[8];
      eight(IN_f32, x + m * X_PITCH, k, b);
#pragma unroll
      for (u32 i = 0; i < 16; ++i) sums[m][i % 2] += w[i % 2][i / 2] * b[i / 2];
    }
#endif
  }
  if (turn + STAGES < turns) {
    __syncthreads();
    fetchRows(turn + STAGES);
    fetchInput(turn + STAGES);
  }
  COMMIT();
}
f32* const mine = partials + warp * M * 16 + g;
#if MATRIX_UNITS
#pragma unroll
for (u32 i = 0; i < (M + 7) / 8 * 4; ++i) {
  const u32 m = i / 4 * 8 + t * 2 + i % 2;
  if (m < M) mine[m * 16 + i % 4 / 2 * 8] = sums[i / 4][i % 4];
}
#else
#pragma unroll
for (u32 i = 0; i < M * 2; ++i) {
  f32 sum = sums[i / 2][i % 2];
  sum += SHUFFLE_XOR(sum, 1);
  sum += SHUFFLE_XOR(sum, 2);
  if (t == 0) mine[i / 2 * 16 + i % 2 * 8] = sum;
}
#endif
__syncthreads();
const auto total = [&](u32 product, u32 m, u32 row) {
  f32 sum = 0;
#pragma unroll
  for (u32 slice = 0; slice < SLICES; ++slice) sum += partials[((slice * SUBTILES + (product * ROWS + row) / 16) * M + m) * 16 + row % 16];
  return sum;
};
)";

struct Matrix {
  Operand rows;
  Quantization quantization;
  int64_t link;

  int64_t blockElements() const { return info(quantization).elements; }
  int64_t blockBytes() const { return byteSize(rows.dtype, info(quantization).bytes); }
};

std::vector<Matrix> matricesOf(const Part& product) {
  std::vector<Matrix> matrices;
  for (const int64_t quantization : product.call.attrs.dims("quantizations")) {
    const size_t input = 1 + matrices.size();
    matrices.push_back(
        {product.call.inputs[input], static_cast<Quantization>(quantization), product.links[input]});
  }
  return matrices;
}

/// The product's epilogue, or a plain copy, as a map whose first input is the sum.
Part epilogueOf(const Part& product) {
  const Call& call = product.call;
  const size_t factors = 1 + call.attrs.dims("quantizations").size();
  const Attrs attrs = call.epilogue() != nullptr
                          ? Attrs{{"body", std::make_shared<const Expr>(*call.epilogue())}}
                          : copyAttrs(call.outputs[0].dtype);
  return {{&mapOp, attrs, joined(call.outputs, part(call.inputs, factors)), call.outputs},
          joined({product.outputLink(0)}, part(product.links, factors))};
}

/// Rows of shared memory lie so that those that a warp reads at once are in different banks.
int64_t pitchFor(int64_t bytes, bool isHalves) {
  return isHalves ? roundUp(bytes + 64, 128) - 64 : roundUp(bytes, 32) + 16;
}

class Writer {
 public:
  Writer(const Call& call, const codegen::Target& target)
      : routine_(call), products_(partsOf(call)), target_(target) {
    if (products_[0].isLoop()) {
      feeder_ = products_[0];
      products_.erase(products_.begin());
    }
  }

  std::optional<codegen::Routine> write() && {
    if (!takesProducts() || (feeder_ && !takesFeeder()) || !chooseTiles()) return std::nullopt;
    code_.text = opening;
    if (feeder_) {
      writeFeeder(*feeder_);
    } else {
      code_.text += afterWaiting;
    }
    writeTiles();
    routine_.name = "thin_product";
    routine_.steps.push_back(
        {.body = code_.text,
         .blocks = blocks_,
         .threads = static_cast<int>(threads_),
         .sharedBytes = fixedBytes() + (stages_ * stageBytes()),
         .functions = fmt::format("{}{}{}{}{}{}", constants(), earlyStart, decodingFunctions,
                                  warpProduct(x_.dtype), functions, rowsFunction())});
    return std::move(routine_);
  }

 private:
  bool takesProducts() {
    const auto rowCounts = [](const Part& product) {
      Dims counts;
      for (const Matrix& matrix : matricesOf(product)) counts.push_back(matrix.rows.shape[0]);
      return counts;
    };
    if (products_.empty() || products_.size() > 2) return false;
    const Part& first = products_[0];
    for (const Part& product : products_) {
      if (product.call.op != &storedProductOp || product.links[0] != first.links[0] ||
          product.call.inputs[0].shape != first.call.inputs[0].shape ||
          rowCounts(product) != rowCounts(first))
        return false;
      // The second's epilogue may read the first's result, element for element. Nothing else is at hand.
      for (size_t i = 1; i < product.call.inputs.size(); ++i) {
        const Operand& input = product.call.inputs[i];
        const Operand& result = first.call.outputs[0];
        const bool isResult = input.shape == result.shape &&
                              sameLayout(result.shape, input.strides, result.strides) &&
                              std::cmp_greater(i, rowCounts(first).size());
        if ((feeder_ && feeder_->outputAt(product.links[i])) ||
            (first.outputAt(product.links[i]) && !isResult))
          return false;
      }
      matrices_ = joined(matrices_, matricesOf(product));
    }
    x_ = first.call.inputs[0];
    depth_ = x_.shape[-1];
    inputRows_ = x_.shape.count() / depth_;
    const bool isQuantized =
        std::ranges::any_of(matrices_, [](const Matrix& m) { return m.blockElements() > 1; });
    // Decoding, and sums without the matrix units, need more warps to keep up with memory.
    threads_ = isQuantized || x_.dtype == DType::f32 ? 512 : 256;
    return true;
  }

  /// Every block does all its work, so that must be little.
  bool takesFeeder() const {
    constexpr int64_t mostElements = 8192;
    constexpr size_t longestBody = 64;
    const Loop loop(feeder_->call);
    const std::optional<size_t> output = feeder_->outputAt(products_[0].links[0]);
    if (!output || x_.shape.count() > mostElements || loop.body.code.size() > longestBody ||
        loop.shape.count() != x_.shape.count() || feeder_->call.outputs[*output].bytes() != x_.bytes())
      return false;
    for (int axis = 0; loop.reduces() && axis < loop.shape.size(); ++axis) {
      if ((loop.reduced[axis] == 1) != (loop.outputs[*output].strides[axis] < depth_)) return false;
    }
    return (!loop.reduces() || loop.rowLength() == depth_) &&
           std::ranges::all_of(loop.body.code, [](const Instr& instr) {
             return instr.prim != Prim::reduce ||
                    (instr.type == DType::f32 && static_cast<Prim>(instr.immediate.integer) == Prim::add);
           });
  }

  int64_t tiles(int64_t rows) const {
    int64_t count = 0;
    for (const Matrix& matrix : matricesOf(products_[0])) count += divideUp(matrix.rows.shape[0], rows);
    return count;
  }
  bool isSkewed() const {
    return std::ranges::any_of(matrices_, [](const Matrix& matrix) { return matrix.blockElements() > 1; });
  }
  int64_t subtiles() const { return std::ssize(products_) * rows_ / warpRows; }
  int64_t rowBytes() const {
    int64_t bytes = 0;
    for (const Matrix& matrix : matrices_)
      bytes = std::max(bytes, span_ / matrix.blockElements() * matrix.blockBytes());
    return bytes;
  }
  int64_t pitch() const { return pitchFor(rowBytes(), !isSkewed() && rowBytes() == 2 * span_); }
  int64_t inputPitch() const {
    return pitchFor(byteSize(x_.dtype, isResident_ ? depth_ : span_), x_.dtype != DType::f32);
  }
  int64_t stageBytes() const {
    return (subtiles() * warpRows * pitch()) + (isResident_ ? 0 : inputRows_ * inputPitch());
  }
  int64_t fixedBytes() const {
    return (isResident_ ? inputRows_ * inputPitch() : 0) +
           byteSize(DType::f32, threads_ / 32 * warpRows * inputRows_);
  }

  bool chooseTiles() {
    constexpr int64_t mostResident = int64_t{40} << 10;
    constexpr int64_t mostInStage = int64_t{52} << 10;
    constexpr int64_t mostStages = 8;
    // What is left over holds the feeder's sums, and lets a small kernel start beside this one.
    const int64_t largest = target_.largestShared * 7 / 8;
    isResident_ = feeder_ || x_.bytes() <= mostResident;
    const int64_t wantedStages = isResident_ ? 4 : 3;
    // Taller tiles read the input less often, and end in fewer sums.
    while (subtiles() < 4 && tiles(2 * rows_) >= target_.processors - 4 &&
           (subtiles() * warpRows < 2 * inputRows_ || tiles(2 * rows_) >= 8 * int64_t{target_.processors}))
      rows_ *= 2;
    const int64_t rounds = divideUp(tiles(rows_), target_.processors);
    blocks_ = divideUp(tiles(rows_), rounds);

    int64_t unit = threads_ / subtiles();
    for (const Matrix& matrix : matrices_) unit = std::max(unit, matrix.blockElements());
    const int64_t room = largest - fixedBytes();
    span_ = depth_;
    const int64_t longestStage = rounds * stageBytes() <= room ? mostInStage : room / wantedStages;
    for (int64_t steps = 2; span_ > unit && stageBytes() > longestStage; ++steps)
      span_ = roundUp(divideUp(depth_, steps), unit);
    stages_ =
        std::min({std::max<int64_t>(room / stageBytes(), 1), rounds * divideUp(depth_, span_), mostStages});
    return fixedBytes() + (stages_ * stageBytes()) <= largest;
  }

  std::string constants() const {
    return fmt::format(
        R"(
#define BOUND {}
typedef {} T;
#define MATRIX_UNITS {:d}
#define IN_T IN_{}
#define INPUT ((const u8*){})
constexpr bool STEADY = {}, SKEWED = {}, RESIDENT = {}, FED = {};
constexpr u32 M = {}, K = {}, SPAN = {}, STAGES = {}, STAGE_BYTES = {}, PITCH = {}, X_PITCH = {}, ROW_BYTES = {};
constexpr u32 PRODUCTS = {}, ROWS = {}, TILES = {}, BLOCKS = {};
constexpr u32 STEPS = (K + SPAN - 1) / SPAN, WARPS = THREADS / 32, SUBTILES = PRODUCTS * ROWS / 16, SLICES = WARPS / SUBTILES;
)",
        isResident_ && threads_ <= 256 ? 3 : 1, toString(x_.dtype), x_.dtype != DType::f32,
        toString(x_.dtype), feeder_ ? "0" : addressesOf(products_[0], routine_)[0],
        std::ranges::all_of(matrices_, [](const Matrix& matrix) { return matrix.rows.steady; }), isSkewed(),
        isResident_, feeder_.has_value(), inputRows_, depth_, span_, stages_, stageBytes(), pitch(),
        inputPitch(), rowBytes(), products_.size(), rows_, tiles(rows_), blocks_);
  }

  std::string rowsFunction() const {
    std::string text = "INLINE Rows rowsOf(const Arguments& arguments, u32 product, u32 tile) {\n";
    for (size_t product = 0; product < products_.size(); ++product) {
      int64_t tile = 0;
      int64_t column = 0;
      for (const Matrix& matrix : matricesOf(products_[product])) {
        const int64_t count = matrix.rows.shape[0];
        const int64_t end = tile + divideUp(count, rows_);
        const bool isLast = end == tiles(rows_);
        text += fmt::format(
            "if (({} || product == {}) && ({} || tile < {})) {{\nconst u32 row = (tile - {}) * ROWS;\n"
            "return {{(const u8*)ARGUMENT({}) + (u64)row * {pitch}, {pitch}, {}, min({} - row, ROWS), {} + "
            "row, {}, {}}};\n}}\n",
            product + 1 == products_.size(), product, isLast, end, tile, matrix.link,
            formatName(matrix.quantization, matrix.rows.dtype), count, column,
            std::countr_zero<uint64_t>(matrix.blockElements()), matrix.blockBytes(),
            fmt::arg("pitch", matrix.rows.bytes() / count));
        tile = end;
        column += count;
      }
    }
    return text + "}\n";
  }

  /// Each block works out the whole input, in shared memory. The first also stores what others read.
  void writeFeeder(const Part& feeder) {
    const size_t output = feeder.outputAt(products_[0].links[0]).value();
    Elements elements(feeder.call, addressesOf(feeder, routine_), output, code_);
    const auto forEach = [&](int64_t m, const auto& action) {
      for (int64_t first = 0; first < depth_; first += threads_) {
        const bool isWhole = first + threads_ <= depth_;
        const std::string k =
            isWhole ? fmt::format("THREAD + {}", first) : fmt::format("min(THREAD + {}, K - 1)", first);
        action(code_.define("u32", fmt::format("{} * K + {}", m, k)),
               isWhole ? "true" : fmt::format("THREAD + {} < K", first));
      }
    };
    const auto loadAll = [&](bool onlySteady) {
      for (size_t input = 0; input < feeder.call.inputs.size(); ++input) {
        for (int64_t m = 0; m < inputRows_ && (feeder.call.inputs[input].steady || !onlySteady); ++m)
          forEach(m, [&](const std::string& element, const std::string&) { elements.load(input, element); });
      }
    };
    loadAll(true);
    code_.text += afterWaiting;
    loadAll(false);

    std::vector<std::map<int, std::string>> totals(inputRows_);
    const std::vector<Instr>& body = elements.loop.body.code;
    for (int i = 0; i < std::ssize(body); ++i) {
      if (body[i].prim != Prim::reduce) continue;
      code_.line("__shared__ f32 shares{}[M][WARPS];", i);
      for (int64_t m = 0; m < inputRows_; ++m) {
        std::string sum = "0.f";
        elements.totals = totals[m];
        forEach(m, [&](const std::string& element, const std::string& exists) {
          sum += fmt::format(" + ({} ? {} : 0)", exists, elements.value(body[i].args[0], element));
        });
        code_.line(
            "f32 total{0}_{1} = {2};\nfor (int d = 1; d < 32; d *= 2) total{0}_{1} += "
            "SHUFFLE_XOR(total{0}_{1}, d);\n"
            "if (THREAD % 32 == 0) shares{0}[{1}][warp] = total{0}_{1};",
            i, m, sum);
      }
      code_.line("__syncthreads();");
      for (int64_t m = 0; m < inputRows_; ++m) {
        totals[m][i] = fmt::format("total{}_{}", i, m);
        code_.line("{0} = 0;\nfor (u32 w = 0; w < WARPS; ++w) {0} += shares{1}[{2}][w];", totals[m][i], i, m);
      }
    }
    for (int64_t m = 0; m < inputRows_; ++m) {
      elements.totals = totals[m];
      forEach(m, [&](const std::string& element, const std::string& exists) {
        const std::string result = elements.result(output, element);
        code_.line("((T*)(resident + {0} * X_PITCH))[{1} - {0} * K] = {2};", m, element, result);
        for (size_t other = 0; other < feeder.call.outputs.size(); ++other)
          elements.store(other, element, "BLOCK == 0 && " + exists);
      });
    }
  }

  void writeTiles() {
    code_.open("for (u32 tile = BLOCK, turn = 0; tile < TILES; tile += BLOCKS)");
    code_.line("const Rows result = rowsOf(arguments, 0, tile);");
    std::vector<Part> parts;
    std::vector<Elements> epilogues;
    for (const Part& product : products_) {
      const Part& part = parts.emplace_back(epilogueOf(product));
      epilogues.emplace_back(part.call, addressesOf(part, routine_), 0, code_);
    }
    const auto forEach = [&](const auto& action) {
      for (int64_t first = 0; first < inputRows_ * rows_; first += threads_) {
        const std::string m = code_.define("u32", fmt::format("min((THREAD + {}) / ROWS, M - 1)", first));
        const std::string element =
            code_.define("u32", fmt::format("{} * {} + result.column + min(THREAD % ROWS, result.count - 1)",
                                            m, parts[0].call.outputs[0].shape[-1]));
        for (size_t product = 0; product < parts.size(); ++product) action(product, m, element, first);
      }
    };
    const auto isFirstResult = [&](size_t product, size_t input) {
      return parts[product].links[input] == parts[0].links[0];
    };
    // What the epilogues read is on its way during the product.
    forEach([&](size_t product, const std::string&, const std::string& element, int64_t) {
      for (size_t input = 1; input < parts[product].call.inputs.size(); ++input) {
        if (!isFirstResult(product, input)) epilogues[product].load(input, element);
      }
    });
    code_.text += multiplying;
    forEach([&](size_t product, const std::string& m, const std::string& element, int64_t first) {
      Elements& epilogue = epilogues[product];
      epilogue.given[0] = code_.define("f32", fmt::format("total({}, {}, THREAD % ROWS)", product, m));
      for (size_t input = 1; input < parts[product].call.inputs.size(); ++input) {
        if (isFirstResult(product, input))
          epilogue.given[static_cast<int64_t>(input)] =
              codegen::widened(epilogues[0].result(0, element), x_.dtype);
      }
      epilogue.store(0, element,
                     fmt::format("THREAD + {} < M * ROWS && THREAD % ROWS < result.count", first));
    });
    code_.close();
  }

  codegen::Routine routine_;
  std::vector<Part> products_;
  const codegen::Target& target_;
  std::optional<Part> feeder_;
  std::vector<Matrix> matrices_;
  Operand x_;
  int64_t inputRows_ = 0;
  int64_t depth_ = 0;
  int64_t threads_ = 0;
  /// Whether the whole input stays in shared memory. Otherwise each stage has its columns.
  bool isResident_ = false;
  /// Of each product in a tile, and the columns of a stage.
  int64_t rows_ = warpRows;
  int64_t span_ = 0;
  int64_t stages_ = 0;
  int64_t blocks_ = 0;
  codegen::Code code_;
};

}  // namespace

bool claimThinProduct(Call& call, const codegen::Target& target) {
  Operand& x = call.inputs[0];
  const int64_t mostRows = x.dtype == DType::f32 ? 32 : 64;
  if (target.largestShared == 0 || x.dtype == DType::f64 || x.shape[-1] % chunk != 0 ||
      x.shape.count() > mostRows * x.shape[-1] || call.outputs[0].shape.count() > INT32_MAX)
    return false;
  const Dims order = allAxes(x.shape.size());
  if (!x.isDense(order) || x.alignment < 16) x.require(order);
  for (size_t input = 1; const int64_t quantization : call.attrs.dims("quantizations")) {
    if (!claimStoredRows(call.inputs[input++], static_cast<Quantization>(quantization))) return false;
  }
  return generateThinProduct(call, target).has_value();
}

std::optional<codegen::Routine> generateThinProduct(const Call& call, const codegen::Target& target) {
  return Writer(call, target).write();
}

}  // namespace trestle::cuda
