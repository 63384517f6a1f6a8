// A block takes ROWS samples at a time through every part, with the weights and all values in shared memory.
// Sums over the samples, such as the gradients of the weights, stay in registers. A second launch adds up
// those of all blocks.
#include "contexts/cuda/stretch.h"

#include <bit>

#include "contexts/codegen/text.h"
#include "contexts/cuda/tile_product.h"
#include "engine/loop.h"
#include "engine/planner/stretches.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace trestle::cuda {
namespace {

constexpr int64_t threads = 512;
constexpr int64_t warps = threads / 32;
constexpr int64_t widest = 256;
/// Of the 128 registers of a thread.
constexpr int64_t mostSums = 72;

int64_t padded(int64_t size) { return roundUp(size, 16); }

/// An operand as a matrix. Its rows are the samples, unless it is a weight or a sum over them.
struct View {
  int64_t link;
  DType dtype;
  int64_t width;
  int64_t rowStride;
  int64_t columnStride;
};

/// A matrix in shared memory, with zeros past its last row and column.
struct Tile {
  DType dtype;
  int64_t width;
  int64_t offset;
  int64_t bytes;

  /// An odd multiple of 16 bytes, so that a column is spread over the banks.
  int64_t pitch() const { return padded(width) + (16 / byteSize(dtype, 1)); }
  std::string text() const { return fmt::format("(({}*)(memory + {}))", toString(dtype), offset); }
};

/// The part of a product that one warp works out at a time.
struct Piece {
  int64_t height;
  int64_t width;
  /// Along a row of the product, and in all.
  int64_t across;
  int64_t count;

  /// In each lane.
  int64_t sums() const { return height * width / 32; }
  std::string corner() const {
    return fmt::format("const int m = piece / {0} * {1}, n = piece % {0} * {2};\n", across, height, width);
  }
  std::string arguments(DType dtype) const {
    return fmt::format("{}, {}, {}", dtype == DType::f16, height / 16, width / 8);
  }
  /// Starts a loop over a lane's sums: number `i` is that of row `r` and column `c`.
  void openEach(codegen::Code& code) const {
    code.open(fmt::format("#pragma unroll\nfor (int i = 0; i < {}; ++i)", sums()));
    code.line(
        "const int r = m + i / {0} * 16 + i / 2 % 2 * 8 + lane / 4, c = n + i % {0} / 4 * 8 + lane % 4 * 2 + "
        "i % 2;",
        width / 2);
  }
};

/// Element-wise work over the samples and a width: a loop, or the epilogue of a product.
struct Formula {
  Expr body;
  int64_t width;
  std::vector<View> inputs;
  std::vector<View> outputs;
  bool overSamples = false;
  bool overColumns = false;
};

class Writer {
 public:
  Writer(const Call& call, const codegen::Target& target, int64_t rows, bool tf32)
      : routine(call),
        call_(call),
        tf32_(tf32),
        samples_(call.attrs.integer("samples")),
        rows_(rows),
        blocks_(std::min<int64_t>(target.processors, divideUp(samples_, rows))) {
    for (size_t number = 0; number < call.parts.size(); ++number) {
      for (size_t i = 0; i < call.parts[number].inputs.size(); ++i)
        lastReader_[linkOf(call.parts[number], i)] = number;
    }
    for (; fits && part_ < call.parts.size(); ++part_) {
      const Call& part = call.parts[part_];
      part.op == &matmulOp ? addProduct(part) : addLoop(part);
      each_.line("BARRIER();");
      std::erase_if(tiles_, [&](const auto& entry) {
        if (lastReader_[entry.first] <= part_) free_.push_back(entry.second);
        return lastReader_[entry.first] <= part_;
      });
    }
    require(sums_ + (divideUp(pieces_, warps) * largestPiece_) <= mostSums);
  }

  void finish() {
    if (pieces_ > 0) start_.line("f32 sums[{}][{}][4] = {{}};", divideUp(pieces_, warps), largestPiece_ / 4);
    const std::string constants = fmt::format(
        "constexpr int ROWS = {}, BLOCKS = {};\nconstexpr i64 SAMPLES = {};\n"
        "#define EXISTS(r) (SAMPLES % ROWS == 0 || r < (int)min(SAMPLES - top, (i64)ROWS))\n",
        rows_, blocks_, samples_);
    routine.steps.push_back(
        {.body = fmt::format(
             "{}extern __shared__ ALIGNED(16) char memory[];\nconst u32 lane = THREAD % 32, warp = THREAD / "
             "32;\n"
             "{}BARRIER();\nfor (i64 top = BLOCK * ROWS; top < SAMPLES; top += BLOCKS * ROWS) {{\n{}}}\n{}",
             constants, start_.text, each_.text, end_.text),
         .blocks = blocks_,
         .threads = threads,
         .sharedBytes = sharedBytes,
         .functions = fmt::format("constexpr bool TF32 = {};{}", tf32_, tileProductText)});
    if (lastBlocks_ == 0) return;
    routine.steps.push_back({constants + "SHARED f32 table[THREADS];\n" + last_.text, lastBlocks_, threads});
  }

  codegen::Routine routine;
  bool fits = true;
  int64_t sharedBytes = 0;
  /// With weights, and how many values those have.
  int products = 0;
  int64_t weightCount = 0;

 private:
  void require(bool condition) { fits = fits && condition; }
  bool isInput(const View& view) const { return std::cmp_less(view.link, call_.inputs.size()); }
  bool isStored(const View& view) const { return view.link < routine.operands; }

  /// Whether only the first axis and the last are above 1, and the first is the samples.
  bool isRows(const Dims& shape) const {
    return shape.size() >= 2 && shape[0] == samples_ && shape.count() == samples_ * shape[-1] &&
           shape[-1] <= widest;
  }

  /// An operand of a part, broadcast to `domain`, with these two axes as rows and columns.
  View viewOf(const Call& part, size_t number, const Dims& domain, int rowAxis = 0, int columnAxis = -1) {
    const Operand& x =
        number < part.inputs.size() ? part.inputs[number] : part.outputs[number - part.inputs.size()];
    const Dims strides = broadcastStrides(x.shape, x.strides, domain);
    require(x.dtype != DType::f64);
    return {linkOf(part, number), x.dtype, strides[columnAxis] == 0 ? 1 : domain[columnAxis],
            strides[rowAxis], strides[columnAxis]};
  }

  static std::string inMemory(const View& view, std::string_view row, std::string_view column) {
    return fmt::format("(({}*)ARGUMENT({}))[(i64)({}) * {} + (i64)({}) * {}]", toString(view.dtype),
                       view.link, row, view.rowStride, column, view.columnStride);
  }

  Tile allocate(DType dtype, int64_t height, int64_t width, bool lasts) {
    Tile tile{dtype, width, sharedBytes};
    tile.bytes = byteSize(dtype, padded(height) * tile.pitch());
    const auto spare = lasts ? free_.end() : std::ranges::find(free_, tile.bytes, &Tile::bytes);
    if (spare == free_.end()) {
      sharedBytes += tile.bytes;
    } else {
      tile.offset = spare->offset;
      free_.erase(spare);
    }
    return tile;
  }

  /// Rows count from `top`, and exist below `end`.
  static void load(codegen::Code& code, const View& view, const Tile& tile, int64_t height,
                   std::string_view top, int64_t end) {
    code.line(
        "#pragma unroll 8\nfor (u32 n = THREAD; n < {0} * {1}; n += THREADS) {{\nconst int r = n / {1}, c = "
        "n % {1};\n"
        "{2}[r * {3} + c] = {4} + r < {5} && c < {6} ? {7} : 0;\n}}",
        padded(height), padded(view.width), tile.text(), tile.pitch(), top, end, view.width,
        inMemory(view, fmt::format("{} + r", top), "c"));
  }

  /// The tile of an operand that an earlier part wrote, which must be read as it was written.
  Tile written(const View& view) {
    const auto found = tiles_.find(view.link);
    require(found != tiles_.end() && found->second.width == view.width &&
            view.columnStride == (view.width > 1 ? 1 : 0) &&
            view.rowStride == (samples_ > 1 ? view.width : 0));
    return fits ? found->second : Tile{};
  }

  Tile samplesOf(const View& view) {
    if (!isInput(view)) return written(view);
    const Tile tile = allocate(view.dtype, rows_, view.width, false);
    load(each_, view, tile, rows_, "top", samples_);
    each_.line("BARRIER();");
    tiles_.emplace(-1 - std::ssize(tiles_),
                   tile);  // No part reads that link, so the tile goes with this one.
    return tile;
  }

  /// A weight lies as it does in memory, once for the products with it and with its transpose.
  std::pair<Tile, bool> weightOf(View view, int64_t height) {
    const bool transposed = view.columnStride > view.rowStride;
    if (transposed)
      view = {view.link, view.dtype, std::exchange(height, view.width), view.columnStride, view.rowStride};
    const std::string key = fmt::format("{} {} {}", inMemory(view, "", ""), height, view.width);
    if (!weights_.contains(key)) {
      load(start_, view, weights_[key] = allocate(view.dtype, height, view.width, true), height, "0", height);
      weightCount += height * view.width;
    }
    return {weights_[key], transposed};
  }

  /// Writes an instruction at row `r` and one column, which may lie past the width.
  std::string evaluate(codegen::Code& code, const Formula& formula, const Instr& instr,
                       const std::vector<std::string>& values, const std::string& column) {
    std::array<std::string, 3> args;
    for (int a = 0; a < instr.arity(); ++a) args[a] = values[instr.args[a]];
    std::string text;
    if (instr.prim == Prim::input) {
      const View& view = formula.inputs[instr.immediate.integer];
      const std::string inside =
          view.width == reach_ ? column : fmt::format("min({}, {})", column, view.width - 1);
      const Tile tile = isInput(view) ? Tile{} : written(view);
      text =
          codegen::widened(isInput(view) ? "__ldg(&" + inMemory(view, "sample", inside) + ")"
                                         : fmt::format("{}[r * {} + {}]", tile.text(), tile.pitch(), inside),
                           view.dtype);
    } else if (instr.prim == Prim::position) {
      const Dims& weights = formula.body.positions[instr.immediate.integer];
      text = fmt::format("sample * {} + (i64)({}) * {}", weights[0], column, weights[1]);
    } else {
      text = codegen::instructionText(formula.body, instr, args);
    }
    require(instr.type != DType::f64);
    return code.define(toString(instr.type), text);
  }

  /// Takes a value in the compute type `from`.
  void store(const View& view, const std::string& column, const std::string& value, DType from) {
    require(view.columnStride <= 1 && view.rowStride == (samples_ > 1 ? view.width : 0));
    const std::string stored = each_.define(toString(view.dtype), codegen::narrowed(value, from, view.dtype));
    const auto below = [&](int64_t end) {
      return end >= reach_ ? "true" : fmt::format("{} < {}", column, end);
    };
    const std::string exists = "EXISTS(r) && " + below(view.width);
    if (isStored(view)) each_.line("if ({}) {} = {};", exists, inMemory(view, "sample", column), stored);
    if (!lastReader_.contains(view.link)) return;
    if (!tiles_.contains(view.link)) tiles_[view.link] = allocate(view.dtype, rows_, view.width, false);
    const Tile& tile = tiles_[view.link];
    each_.line("if ({1}) {2}[r * {3} + {0}] = {4} ? {5} : 0;", column, below(padded(view.width)), tile.text(),
               tile.pitch(), exists, stored);
  }

  /// Keeps the weights of the first axis and of the last.
  static Expr withRowPositions(Expr body, const Dims& domain) {
    for (Dims& weights : body.positions) {
      const Dims all = broadcastStrides(Dims::filled(weights.size(), 0), weights, domain);
      weights = {all[0], all[-1]};
    }
    return body;
  }

  /// Larger pieces load less for each term, which is what limits plain fp32. Otherwise most warps should have
  /// one.
  Piece pieceOf(DType dtype, int64_t rows, int64_t columns, bool mayWiden) const {
    const bool plain = dtype == DType::f32 && !tf32_;
    const int64_t height =
        plain && padded(rows) % 32 == 0 && padded(rows) * padded(columns) >= 1024 ? 32 : 16;
    const bool wide = height == 32 || (mayWiden && padded(rows) * padded(columns) >= warps / 2 * 512);
    const int64_t width = wide && padded(columns) % 32 == 0 ? 32 : 16;
    return {height, width, padded(columns) / width, padded(columns) / width * padded(rows) / height};
  }

  void addProduct(const Call& part) {
    const Dims& a = part.inputs[0].shape;
    const Dims& b = part.inputs[1].shape;
    const Dims& shape = part.outputs[0].shape;
    const View weight = viewOf(part, 1, b, -2);
    require(weight.width == b[-1]);
    if (!isRows(a) || !isRows(shape) || b.count() != b[-2] * b[-1] || !isInput(weight)) {
      addOuterProduct(part);
      return;
    }
    ++products;
    reach_ = padded(b[-1]);
    const View x = viewOf(part, 0, a);
    require(x.width == a[-1]);
    const Tile left = samplesOf(x);
    const auto [right, transposed] = weightOf(weight, b[-2]);
    const Piece piece = pieceOf(x.dtype, rows_, b[-1], true);
    each_.open(fmt::format("for (u32 piece = warp; piece < {}; piece += {})", piece.count, warps));
    each_.line("{}f32 d[{}][4] = {{}};", piece.corner(), piece.sums() / 4);
    each_.line("multiply<{}, {}, false, {}, {}, {}>(d, {}, {}, m, n);", piece.arguments(x.dtype),
               padded(a[-1]), left.pitch(), transposed, right.pitch(), left.text(), right.text());
    piece.openEach(each_);
    each_.line("const i64 sample = top + (EXISTS(r) ? r : 0);");
    std::string value = "d[i / 4][i % 4]";
    DType type = DType::f32;
    if (part.epilogue() != nullptr) {
      Formula formula{withRowPositions(*part.epilogue(), shape), shape[-1], {{}}};
      for (size_t i = 2; i < part.inputs.size(); ++i) formula.inputs.push_back(viewOf(part, i, shape));
      std::vector<std::string> values;
      for (const Instr& instr : formula.body.code) {
        const bool isSum = instr.prim == Prim::input && instr.immediate.integer == 0;
        values.push_back(isSum ? each_.define("f32", codegen::rounded(value, type, x.dtype))
                               : evaluate(each_, formula, instr, values, "c"));
      }
      value = values[formula.body.results[0]];
      type = formula.body.code[formula.body.results[0]].type;
    }
    store(viewOf(part, part.inputs.size(), shape), "c", value, type);
    each_.close();
    each_.close();
  }

  /// The pieces of all these products are dealt out to the warps in turn.
  void addOuterProduct(const Call& part) {
    const Dims& a = part.inputs[0].shape;
    const Dims& b = part.inputs[1].shape;
    require(a.size() == 2 && isRows({a[1], a[0]}) && isRows(b) && part.epilogue() == nullptr);
    if (!fits) return;

    const Tile left = samplesOf(viewOf(part, 0, a, 1, 0));
    const Tile right = samplesOf(viewOf(part, 1, b));
    require(left.width == a[0] && right.width == b[1]);
    const Piece piece = pieceOf(left.dtype, a[0], b[1], false);
    const std::string shares = reserve(a[0] * b[1]);
    for (int64_t turn = pieces_ / warps; turn * warps < pieces_ + piece.count; ++turn) {
      for (codegen::Code* code : {&each_, &end_}) {
        code->open(fmt::format("if (const u32 piece = warp + {}; piece < {})", (turn * warps) - pieces_,
                               piece.count));
        code->line("{}", piece.corner());
      }
      each_.line("multiply<{}, ROWS, true, {}, false, {}>(sums[{}], {}, {}, m, n);",
                 piece.arguments(left.dtype), left.pitch(), right.pitch(), turn, left.text(), right.text());
      piece.openEach(end_);
      end_.line("if (r < {0} && c < {1}) {2}[(BLOCK * {0} + r) * {1} + c] = sums[{3}][i / 4][i % 4];", a[0],
                b[1], shares, turn);
      for (codegen::Code* code : {&each_, &end_, &end_}) code->close();
    }
    pieces_ += piece.count;
    largestPiece_ = std::max(largestPiece_, piece.sums());
    const View result = viewOf(part, 2, part.outputs[0].shape);
    openLast(a[0] * b[1]);
    const std::string total = totalOf(shares, a[0] * b[1], Prim::add);
    if (isStored(result)) {
      last_.line("if (stores) {} = {};",
                 inMemory(result, fmt::format("c / {}", b[1]), fmt::format("c % {}", b[1])),
                 codegen::narrowed(total, DType::f32, result.dtype));
    }
    last_.close();
  }

  /// Room for this many sums from each block.
  std::string reserve(int64_t count) {
    return fmt::format("((f32*)(ARGUMENT({}) + {}))", routine.workspaceArgument(),
                       routine.reserve(byteSize(DType::f32, count * blocks_)));
  }

  /// Starts the work of some blocks of the second launch. Each has 32 results `c`, and a warp for a share of
  /// each.
  void openLast(int64_t count) {
    last_.open(fmt::format("if (BLOCK - {}u < {})", lastBlocks_, divideUp(count, 32)));
    last_.line(
        "const int c = (BLOCK - {}) * 32 + THREAD % 32;\nconst i64 sample = 0;\nconst bool stores = THREAD < "
        "32 && c < {};",
        lastBlocks_, count);
    lastBlocks_ += divideUp(count, 32);
    reach_ = roundUp(count, 32);
  }

  static std::string startOf(Prim combine) {
    return codegen::constantText(identity(combine, DType::f32), DType::f32);
  }
  static std::string folding(Prim combine, const std::string& total, const std::string& term) {
    return fmt::format("{{ const f32 term = {}; {} = {}; }}", term, total,
                       codegen::formulaText(combine, DType::f32, {total, "term"}));
  }

  std::string totalOf(const std::string& shares, int64_t count, Prim combine) {
    std::string total = fmt::format("total{}", names_++);
    last_.line(
        "f32 {0} = {1};\n#pragma unroll\nfor (int n = 0; n < BLOCKS; n += {2}) if (n + THREAD / 32 < BLOCKS "
        "&& c < {3}) {4}\n"
        "BARRIER();\ntable[THREAD] = {0};\nBARRIER();\nfor (int n = 32; THREAD < 32 && n < THREADS; n += 32) "
        "{5}",
        total, startOf(combine), warps, count,
        folding(combine, total, fmt::format("{}[(n + THREAD / 32) * {} + c]", shares, count)),
        folding(combine, total, "table[THREAD + n]"));
    return total;
  }

  Formula formulaOf(const Call& part) {
    const Dims& domain = part.op == &loopOp ? part.attrs.dims("domain")
                                            : (part.op == &mapOp ? part.outputs : part.inputs)[0].shape;
    require(isRows(domain));
    if (!fits) return {};
    const Dims axes = part.op == &mapOp ? Dims{} : part.attrs.dims("axes");
    Formula formula{
        withRowPositions(part.op == &reduceOp ? Loop(part).body : part.attrs.expr("body"), domain),
        domain[-1],
        {},
        {},
        axes.contains(0),
        axes.contains(domain.size() - 1)};
    for (size_t i = 0; i < part.inputs.size() + part.outputs.size(); ++i)
      (i < part.inputs.size() ? formula.inputs : formula.outputs).push_back(viewOf(part, i, domain));
    return formula;
  }

  /// A few neighbouring lanes share a row, and each has one value of every instruction for each of its
  /// columns.
  void addLoop(const Call& part) {
    const Formula formula = formulaOf(part);
    if (!fits) return;
    const auto lanes = std::min<int64_t>(std::bit_ceil<uint64_t>(padded(formula.width) / 4), 32);
    std::vector<std::string> columns(divideUp(padded(formula.width), lanes));
    reach_ = lanes * std::ssize(columns);
    for (size_t j = 0; j < columns.size(); ++j)
      columns[j] = fmt::format("(lane % {} * {} + {})", lanes, columns.size(), j);
    // Whole warps go round together, since ROWS is a multiple of 8.
    each_.line("#pragma unroll 4");
    each_.open(fmt::format("for (int r = THREAD / {0}; r < ROWS; r += THREADS / {0})", lanes));
    each_.line("const i64 sample = top + (EXISTS(r) ? r : 0);");
    std::vector<std::vector<std::string>> values(columns.size());
    // What waits for a sum over the samples belongs to the second launch.
    std::vector<bool> waits;
    std::map<size_t, std::string> shares;
    for (const Instr& instr : formula.body.code) {
      const bool sums = instr.prim == Prim::reduce && formula.overSamples;
      const bool late = std::any_of(instr.args.begin(), instr.args.begin() + instr.arity(),
                                    [&](int arg) { return waits[arg]; });
      require(instr.prim != Prim::reduce || (instr.type == DType::f32 && !late));
      std::vector<std::string> own(columns.size());
      for (size_t j = 0; j < columns.size() && !late; ++j)
        own[j] = instr.prim == Prim::reduce ? values[j][instr.args[0]]
                                            : evaluate(each_, formula, instr, values[j], columns[j]);
      const auto combine = static_cast<Prim>(instr.immediate.integer);
      if (instr.prim == Prim::reduce && formula.overColumns)
        own.assign(own.size(), alongRow(combine, own, columns, formula.width, lanes));
      if (sums)
        shares[waits.size()] = overSamples(combine, formula.overColumns ? std::vector{own[0]} : own,
                                           formula.overColumns ? 1 : formula.width, lanes);
      for (size_t j = 0; j < columns.size(); ++j) values[j].push_back(own[j]);
      waits.push_back(sums || late);
    }
    std::vector<size_t> left;
    for (size_t i = 0; i < formula.outputs.size(); ++i) {
      const int result = formula.body.results[i];
      if (waits[result]) left.push_back(i);
      for (size_t j = 0; j < columns.size() && !waits[result]; ++j)
        store(formula.outputs[i], columns[j], values[j][result], formula.body.code[result].type);
    }
    each_.close();
    if (!left.empty()) finishLoop(formula, left, shares);
  }

  std::string alongRow(Prim combine, const std::vector<std::string>& terms,
                       const std::vector<std::string>& columns, int64_t width, int64_t lanes) {
    std::string total = fmt::format("total{}", names_++);
    each_.line("f32 {} = {};", total, startOf(combine));
    for (size_t j = 0; j < terms.size(); ++j)
      each_.line("if ({} < {}) {}", columns[j], width, folding(combine, total, terms[j]));
    for (int64_t distance = 1; distance < lanes; distance *= 2)
      each_.line("{}", folding(combine, total, fmt::format("SHUFFLE_XOR({}, {})", total, distance)));
    return total;
  }

  /// Returns where the blocks leave their totals. The threads of a block meet in memory that is free by then.
  std::string overSamples(Prim combine, const std::vector<std::string>& terms, int64_t count, int64_t lanes) {
    std::string shares = reserve(count);
    sharedBytes = std::max(sharedBytes, byteSize(DType::f32, threads));
    sums_ += std::ssize(terms);
    for (size_t j = 0; j < terms.size(); ++j) {
      const std::string total = fmt::format("total{}", names_++);
      start_.line("f32 {} = {};", total, startOf(combine));
      each_.line("if (EXISTS(r)) {}", folding(combine, total, terms[j]));
      end_.line(
          "BARRIER();\n((f32*)memory)[THREAD] = {0};\nBARRIER();\nif (THREAD < {1} && {2} < {3}) "
          "{{\n"
          "for (int n = {1}; n < THREADS; n += {1}) {4}\n{5}[BLOCK * {3} + {2}] = {0};\n}}",
          total, lanes, fmt::format("THREAD * {} + {}", terms.size(), j), count,
          folding(combine, total, "((f32*)memory)[THREAD + n]"), shares);
    }
    return shares;
  }

  /// These outputs must follow from the sums and from inputs of the whole call that are the same for all
  /// samples.
  void finishLoop(const Formula& formula, const std::vector<size_t>& outputs,
                  const std::map<size_t, std::string>& shares) {
    const int64_t count = formula.overColumns ? 1 : formula.width;
    const std::vector<Instr>& code = formula.body.code;
    std::vector<bool> needed(code.size());
    for (const size_t i : outputs) needed[formula.body.results[i]] = true;
    for (size_t i = code.size(); i-- > 0;) {
      for (int a = 0; needed[i] && !shares.contains(i) && a < code[i].arity(); ++a)
        needed[code[i].args[a]] = true;
    }
    openLast(count);
    std::vector<std::string> values(code.size());
    for (size_t i = 0; i < code.size(); ++i) {
      if (!needed[i]) continue;
      require(code[i].prim != Prim::input || isInput(formula.inputs[code[i].immediate.integer]));
      values[i] = shares.contains(i)
                      ? totalOf(shares.at(i), count, static_cast<Prim>(code[i].immediate.integer))
                      : evaluate(last_, formula, code[i], values, "c");
    }
    for (const size_t i : outputs) {
      const View& view = formula.outputs[i];
      const int result = formula.body.results[i];
      require(view.rowStride == 0 && view.width == count);
      if (isStored(view))
        last_.line("if (stores) {} = {};", inMemory(view, "0", "c"),
                   codegen::narrowed(values[result], code[result].type, view.dtype));
    }
    last_.close();
  }

  const Call& call_;
  bool tf32_;
  int64_t samples_;
  int64_t rows_;
  int64_t blocks_;
  size_t part_ = 0;
  /// The columns that the threads of this part go through. Those that all exist need no checks.
  int64_t reach_ = 0;
  /// These two are by link.
  std::map<int64_t, size_t> lastReader_;
  std::map<int64_t, Tile> tiles_;
  std::vector<Tile> free_;
  std::map<std::string, Tile> weights_;
  /// Before the samples, for each ROWS of them, after them, and the second launch.
  codegen::Code start_;
  codegen::Code each_;
  codegen::Code end_;
  codegen::Code last_;
  int64_t lastBlocks_ = 0;
  /// What each thread keeps in registers: sums of loops, and its share of the pieces of outer products.
  int64_t sums_ = 0;
  int64_t pieces_ = 0;
  int64_t largestPiece_ = 0;
  int names_ = 0;
};

}  // namespace

std::optional<codegen::Routine> generateStretch(const Call& call, const codegen::Target& target, bool tf32) {
  // As many rows as fit, but few enough for every processor to have some.
  const int64_t share = divideUp(call.attrs.integer("samples"), target.processors);
  for (auto rows = std::clamp<int64_t>(std::bit_ceil<uint64_t>(share), 16, 128); rows >= 16; rows /= 2) {
    Writer writer(call, target, rows, tf32);
    // Every block loads all the weights first, which a single layer or a few samples do not make up for.
    const bool gains =
        (call.parts.size() == 1 || writer.products >= 3) && writer.weightCount <= 16384 + (64 * share);
    if (!writer.fits || !gains) break;
    if (writer.sharedBytes > target.largestShared) continue;
    writer.finish();
    return std::move(writer.routine);
  }
  return std::nullopt;
}

bool suitsStretch(const Dims& domain) {
  return domain[-1] <= widest && domain.count() == domain[0] * domain[-1];
}

}  // namespace trestle::cuda
