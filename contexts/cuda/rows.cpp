// Blocks stay resident and take the rows in turn. A thread has the same columns of each, so it keeps its
// share of the tallies in registers throughout. A further launch combines the blocks' shares, in a fixed
// order.
#include "contexts/cuda/rows.h"

#include <numeric>

#include "contexts/codegen/values.h"
#include "contexts/codegen/writer.h"
#include "engine/planner/copies.h"
#include "graph/scalar.h"

namespace trestle::cuda {
namespace {

using codegen::Access;
using codegen::Corner;
using codegen::Nest;
using codegen::Target;

constexpr int warp = 32;
/// The shared memory that a block needs for its tables, and that the driver keeps for it.
constexpr int64_t besides = 4096;

constexpr std::string_view functionsText = R"(
INLINE void copyToShared(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from) : "memory");
#else
  *(int4*)to = *(const int4*)from;
#endif
}
INLINE void awaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
INLINE void meet(u32 barrier, u32 threads) { asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }
)";

// The built-in forms would take longer than the memory does, for digits that bf16 does not have.
constexpr std::string_view coarseText = R"(
INLINE f32 coarseTanh(f32 a) { f32 y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(a)); return y; }
INLINE f64 coarseTanh(f64 a) { return tanh(a); }
#define exp(a) quickExp(a)
#define tanh(a) coarseTanh(a)
)";

/// A loop as a nest whose last axes, the reduced ones, are a row.
struct Rows : Nest {
  explicit Rows(const Call& call) : Rows(call, Loop(call)) {}
  Rows(const Call& call, const Loop& loop) : Nest(loop), levels(loop.levels) {
    if (!loop.reduces()) reduced = Dims::filled(shape.size(), 0).with(-1, 1);
    for (size_t output = 0; output < outputs.size(); ++output) tallies.push_back(tallyOf(call, output));
  }

  int64_t length() const { return count(true); }
  bool changesWithRow(const Dims& strides) const {
    return std::ranges::any_of(allAxes(shape.size()),
                               [&](int64_t axis) { return reduced[axis] == 0 && strides[axis] != 0; });
  }
  /// Whether it has other elements for each row.
  bool streams(const Access& access) const { return changesWithRow(access.strides) && variesInRow(access); }
  int64_t streamedBytes() const {
    int64_t bytes = 0;
    for (const Access& input : inputs) bytes += streams(input) ? byteSize(input.dtype, length()) : 0;
    return bytes;
  }
  /// Whether it starts from rows of bf16. An outer product of vectors starts from no rows at all.
  bool isCoarse() const {
    return streamedBytes() > 0 && std::ranges::all_of(inputs, [&](const Access& x) {
             return !streams(x) || x.dtype == DType::bf16;
           });
  }
  int columnTallies() const {
    int found = 0;
    for (size_t i = 0; i < outputs.size(); ++i) found += tallies[i] && variesInRow(outputs[i]) ? 1 : 0;
    return found;
  }

  /// Whether it has an element for each of a row's, or just one.
  bool isAllOrOne(const Access& tally) const {
    const auto isKept = [&](int64_t axis) {
      return reduced[axis] == 0 || tally.variesAlong(static_cast<int>(axis));
    };
    return !variesInRow(tally) || std::ranges::all_of(allAxes(shape.size()), isKept);
  }

  bool fits(const Target& target) const {
    bool fit = areManyRows(count(false), length(), target) && std::ranges::is_sorted(reduced);
    for (size_t i = 0; i < outputs.size(); ++i) {
      fit = fit && changesWithRow(outputs[i].strides) != tallies[i].has_value() &&
            (!tallies[i] || (body.code[body.results[i]].type == DType::f32 && isAllOrOne(outputs[i])));
    }
    return fit && std::ranges::none_of(body.code, [](const Instr& instr) {
             return instr.prim == Prim::reduce && instr.type != DType::f32;
           });
  }

  std::vector<Loop::Level> levels;
  std::vector<std::optional<Prim>> tallies;
};

struct Layout {
  /// A thread has `repeats` vectors of `width` elements of a row, which has `lanes` threads.
  int64_t width = 1;
  int64_t repeats = 1;
  int64_t lanes = 1;
  /// How many rows a block has at once.
  int64_t slots = 1;
  int64_t blocks = 1;
  /// Whether the row is in shared memory rather than in registers.
  bool staged = false;
  /// Whether the next row is fetched into the cache meanwhile.
  bool prefetches = true;

  int64_t threads() const { return lanes * slots; }
};

std::vector<Layout> heldLayouts(const Rows& rows, const Target& target) {
  const auto registersFor = [&](int64_t elements) { return 28 + (elements * (3 + rows.columnTallies())); };
  std::vector<Layout> all;
  for (const int64_t widest : {8, 4}) {
    const int64_t width = std::gcd(rows.shape[-1], widest);
    const int64_t vectors = rows.length() / width;
    for (int64_t repeats = 1; repeats <= 4 && (widest == 8 || rows.shape[-1] % 8 == 0); ++repeats) {
      const int64_t needed = divideUp(vectors, repeats);
      const auto lanes =
          needed > warp ? roundUp(needed, warp) : static_cast<int64_t>(std::bit_ceil<uint64_t>(needed));
      // Registers are handed out to four warps at a time. A block has 15 barriers for its rows.
      const int64_t threads = std::min<int64_t>(65536 / registersFor(width * repeats) / 128 * 128, 1024);
      const int64_t slots = std::min(threads / lanes, lanes > warp ? 15 : threads);
      const int64_t shares = rows.columnTallies() > 0 ? byteSize(DType::f32, slots * rows.length()) : 0;
      if (slots == 0 || divideUp(vectors, lanes) < repeats ||
          shares + besides > std::max(target.sharedBytes, target.largestShared))
        continue;
      all.push_back({width, repeats, lanes, slots,
                     std::min<int64_t>(divideUp(rows.count(false), slots), target.processors)});
    }
  }
  // The most elements in flight first.
  std::ranges::stable_sort(all, std::greater(), &Layout::slots);
  all.resize(std::min<size_t>(all.size(), 5));
  return all;
}

std::vector<Layout> stagedLayouts(const Rows& rows, const Target& target) {
  constexpr int64_t width = 8;
  const int64_t bytes = rows.streamedBytes() + besides;
  const auto isPlain = [&](const Access& input) {
    const auto isAligned = [&](int64_t stride) { return byteSize(input.dtype, stride) % 16 == 0; };
    return !rows.streams(input) || (input.strides[-1] == 1 && input.alignment % 16 == 0 && isAligned(width) &&
                                    std::all_of(input.strides.begin(), input.strides.end() - 1, isAligned));
  };
  if (rows.passes() < 2 || rows.length() != rows.shape[-1] || rows.length() % width != 0 ||
      rows.length() <= 8192 || rows.columnTallies() > 0 || bytes > target.largestShared ||
      !std::ranges::all_of(rows.inputs, isPlain)) {
    return {};
  }
  // While one block of a processor waits for its row, the others work.
  const int64_t resident = std::min<int64_t>(target.largestShared / bytes, 4);
  const int64_t lanes = resident == 1 ? 1024 : 1024 / resident / warp * warp;
  const Layout once{width, divideUp(rows.length() / width, lanes), lanes, 1, rows.count(false), true, false};
  if (resident > 1) return {once};
  return {{width, once.repeats, lanes, 1, target.processors, true, true}, once};
}

std::vector<Layout> layoutsOf(const Rows& rows, bool tallied, const Target& target) {
  if (!rows.fits(target)) return {};
  const std::vector<Layout> staged = stagedLayouts(rows, target);
  return staged.empty() && tallied ? heldLayouts(rows, target) : staged;
}

std::string combined(Prim combine, const std::string& a, const std::string& b) {
  return codegen::formulaText(combine, DType::f32, {a, b});
}

std::string identityText(Prim combine) {
  return codegen::constantText(identity(combine, DType::f32), DType::f32);
}

class Writer {
 public:
  Writer(const Call& call, const Rows& rows, const Layout& layout, const Target& target)
      : rows_(rows),
        layout_(layout),
        target_(target),
        routine_(call),
        nest_(rows),
        stages_(rows.stages()),
        tile_(Dims::filled(rows.shape.size(), 1).with(-1, layout.width)),
        values_(nest_, tile_, code_) {}

  codegen::Routine write() {
    declare();
    code_.line("#pragma unroll 1");
    code_.open(fmt::format("for (idx first = BLOCK * {}; first < {}; first += {})", layout_.slots,
                           rows_.count(false), layout_.blocks * layout_.slots));
    beginRow();
    for (int pass = 0; pass < std::max(rows_.passes(), lastTallyStage() + 1); ++pass) writePass(pass);
    for (int i = 0; i < std::ssize(nest_.outputs); ++i) {
      if (!rows_.tallies[i] && !rows_.variesInRow(nest_.outputs[i]))
        values_.store(i, row_, "active && lane == 0");
    }
    code_.close();
    routine_.name = layout_.staged ? "long_row_loop" : "tallied_loop";
    routine_.steps.emplace_back();
    publish(true);
    publish(false);
    routine_.steps[0] = {.body = std::move(code_.text),
                         .blocks = layout_.blocks,
                         .threads = static_cast<int>(layout_.threads()),
                         .sharedBytes = sharedBytes_,
                         .functions = fmt::format("{}{}", functionsText, rows_.isCoarse() ? coarseText : "")};
    return std::move(routine_);
  }

 private:
  /// One of a thread's vectors in a row.
  struct Piece {
    std::string number;
    /// Whether it is within the row.
    std::string inside;
    Corner corner;
  };

  const Instr& instr(int i) const { return nest_.body.code[i]; }
  int64_t vectors() const { return rows_.length() / layout_.width; }

  int lastTallyStage() const {
    int last = 0;
    for (size_t i = 0; i < nest_.outputs.size(); ++i)
      last = std::max(last, rows_.tallies[i] ? stages_[nest_.body.results[i]] : 0);
    return last;
  }

  std::string tallyName(size_t output, size_t piece, int64_t element) const {
    if (!rows_.variesInRow(nest_.outputs[output])) return fmt::format("tally{}", output);
    return fmt::format("tally{}[{}][{}]", output, piece, element);
  }

  /// Fills in the reduced or the kept axes of a corner.
  Corner unravel(const std::string& number, bool reduced, Corner corner) {
    int64_t inner = 1;
    for (int axis = tile_.size() - 1; axis >= 0; --axis) {
      if ((nest_.reduced[axis] == 1) != reduced) continue;
      const int64_t tiles = nest_.shape[axis] / tile_[axis];
      const bool outermost = inner * tiles == nest_.count(reduced, tile_);
      corner[axis] =
          code_.define("idx", fmt::format("{} / {}{} * {}", number, inner,
                                          outermost ? "" : fmt::format(" % {}", tiles), tile_[axis]));
      inner *= tiles;
    }
    return corner;
  }

  /// A thread's vectors, if they are held in registers. One past the end stands in for the first.
  std::vector<Piece> pieces(const Corner& row) {
    std::vector<Piece> all;
    for (int64_t start = 0; start < vectors() && !layout_.staged; start += layout_.lanes) {
      Piece piece{code_.define("idx", fmt::format("lane + {}", start)), "true"};
      if (start + layout_.lanes > vectors()) {
        piece.inside = code_.define("bool", fmt::format("{} < {}", piece.number, vectors()));
        piece.number = code_.define("idx", fmt::format("{} ? {} : 0", piece.inside, piece.number));
      }
      piece.corner = unravel(piece.number, true, row);
      all.push_back(std::move(piece));
    }
    return all;
  }

  void compute(int i, const Corner& corner) {
    for (const Dims& delta : values_.deltas(true)) values_.at(i, {corner, delta});
  }

  /// Loads the inputs that change with the row, or those that do not.
  void loadInputs(const std::vector<Piece>& held, bool changing) {
    for (const Piece& piece : held) {
      for (int i = 0; i < std::ssize(stages_); ++i) {
        if (instr(i).prim == Prim::input &&
            rows_.changesWithRow(rows_.inputs[instr(i).immediate.integer].strides) == changing)
          compute(i, piece.corner);
      }
    }
  }

  void declare() {
    code_.line("typedef u{0} idx; typedef i{0} sidx;", nest_.isHuge() ? 64 : 32);
    code_.line("extern SHARED ALIGNED(16) char space[];");
    code_.line("const idx lane = THREAD % {0}, slot = THREAD / {0};", layout_.lanes);
    const auto pointer = [&](std::string_view name, size_t i, const Access& x, const std::string& address) {
      code_.line("{0}* const {1}{2} = ({0}*)({3});", toString(x.dtype), name, i,
                 address.empty() ? fmt::format("ARGUMENT({})", x.argument) : address);
    };
    for (size_t i = 0; i < nest_.inputs.size(); ++i) {
      Access& input = nest_.inputs[i];
      pointer("source", i, input, "");
      if (!layout_.staged || !rows_.streams(input)) {
        pointer("in", i, input, "");
        continue;
      }
      pointer("in", i, input, fmt::format("space + {}", sharedBytes_));
      sharedBytes_ += byteSize(input.dtype, rows_.length());
      input.strides = Dims::filled(tile_.size(), 0).with(-1, 1);
    }
    for (size_t i = 0; i < nest_.outputs.size(); ++i) {
      pointer("out", i, nest_.outputs[i], "");
      if (!rows_.tallies[i]) continue;
      const bool columns = rows_.variesInRow(nest_.outputs[i]);
      code_.line("f32 {};", tallyName(i, layout_.repeats, layout_.width));
      for (int64_t n = 0; n < (columns ? layout_.repeats * layout_.width : 1); ++n)
        code_.line("{} = {};", tallyName(i, n / layout_.width, n % layout_.width),
                   identityText(*rows_.tallies[i]));
    }
    // Alternating between two tables saves a second barrier.
    code_.line("SHARED f32 table[2][{}][{}];\nu32 side = 0;",
               std::max<int64_t>(std::ranges::count(nest_.body.code, Prim::reduce, &Instr::prim), 1),
               layout_.threads() / warp);
    loadInputs(pieces(Corner(tile_.size())), false);
  }

  /// Calls `action(input, its address there)` for the inputs that stream.
  template <class Action>
  void forEachStream(const Corner& corner, const Action& action) {
    for (size_t i = 0; i < rows_.inputs.size(); ++i) {
      if (!rows_.streams(rows_.inputs[i])) continue;
      std::string address = fmt::format("source{}", i);
      for (int axis = 0; axis < tile_.size(); ++axis)
        address += fmt::format(" + (sidx){} * {}", corner[axis], rows_.inputs[i].strides[axis]);
      action(i, address);
    }
  }

  /// Calls `action(piece, its number among the thread's)`: in a loop, if the row is staged.
  template <class Action>
  void forEachPiece(const Corner& row, const Action& action) {
    size_t number = 0;
    for (const Piece& piece : pieces(row)) action(piece, number++);
    if (!layout_.staged) return;
    code_.line("#pragma unroll 2");
    code_.open(fmt::format("for (idx at = lane; at < {}; at += {})", vectors(), layout_.lanes));
    action(Piece{"at", "true", unravel("at", true, row)}, 0);
    code_.close();
  }

  void beginRow() {
    // Threads past the last row repeat another, so that all reach the barriers, but store nothing.
    code_.line("const bool active = first + slot < {};\nconst idx row = active ? first + slot : first;",
               rows_.count(false));
    row_ = unravel("row", false, Corner(tile_.size()));
    loadInputs(pieces(row_), true);
    // A thread reads only what it has copied itself, so it need not wait for the others.
    if (layout_.staged) {
      forEachPiece(row_, [&](const Piece& piece, size_t) {
        forEachStream(piece.corner, [&](size_t i, const std::string& address) {
          const int64_t perCopy = 16 / byteSize(rows_.inputs[i].dtype, 1);
          for (int64_t done = 0; done < layout_.width; done += perCopy)
            code_.line("copyToShared(in{} + {} + {}, {} + {});", i, piece.corner.back(), done, address, done);
        });
      });
      code_.line("awaitCopies();");
    }
    if (!layout_.prefetches) return;
    const std::string next = code_.define("idx", fmt::format("row + {}", layout_.blocks * layout_.slots));
    code_.open(fmt::format("if ({} < {})", next, rows_.count(false)));
    forEachPiece(unravel(next, false, Corner(tile_.size())), [&](const Piece& piece, size_t) {
      forEachStream(piece.corner,
                    [&](size_t, const std::string& address) { code_.line("prefetch({});", address); });
    });
    code_.close();
  }

  Prim combinerOf(int i) const { return static_cast<Prim>(instr(i).immediate.integer); }
  std::string totalOf(int i) const { return values_.accumulator(i, Dims::filled(tile_.size(), 0)); }

  void writePass(int pass) {
    std::vector<int> reductions;
    for (int i = 0; i < std::ssize(stages_); ++i) {
      if (layout_.staged && stages_[i] == pass && rows_.levels[i] != Loop::Level::element) compute(i, row_);
      if (instr(i).prim != Prim::reduce || stages_[i] != pass + 1) continue;
      reductions.push_back(i);
      code_.line("f32 {} = {};", totalOf(i), identityText(combinerOf(i)));
    }
    forEachPiece(row_, [&](const Piece& piece, size_t number) {
      const auto add = [&](const std::string& condition, Prim combine, int term, const auto& totalFor) {
        for (const Dims& delta : values_.deltas(true)) {
          const std::string total = totalFor(delta[-1]);
          const std::string value = values_.at(term, {piece.corner, delta});
          code_.line("if ({}) {} = {};", condition, total, combined(combine, total, value));
        }
      };
      for (const int i : reductions)
        add(piece.inside, combinerOf(i), instr(i).args[0], [&](int64_t) { return totalOf(i); });
      for (int i = 0; i < std::ssize(nest_.outputs); ++i) {
        const int result = nest_.body.results[i];
        if (stages_[result] != pass) continue;
        if (const std::optional<Prim> combine = rows_.tallies[i]) {
          add("active && " + piece.inside, *combine, result,
              [&](int64_t e) { return tallyName(i, number, e); });
        } else if (rows_.variesInRow(nest_.outputs[i])) {
          values_.store(i, piece.corner, "active && " + piece.inside);
        }
      }
    });
    combineLanes(reductions);
  }

  void shuffle(Prim combine, const std::string& total, int64_t lanes) {
    for (int distance = 1; distance < std::min<int64_t>(lanes, warp); distance *= 2) {
      code_.line("{{ const f32 other = SHUFFLE_XOR({0}, {1}); {0} = {2}; }}", total, distance,
                 combined(combine, total, "other"));
    }
  }

  void combineLanes(const std::vector<int>& reductions) {
    for (const int i : reductions) shuffle(combinerOf(i), totalOf(i), layout_.lanes);
    if (layout_.lanes <= warp || reductions.empty()) return;
    const int64_t warps = layout_.lanes / warp;
    for (size_t n = 0; n < reductions.size(); ++n)
      code_.line("if (THREAD % 32 == 0) table[side][{}][THREAD / 32] = {};", n, totalOf(reductions[n]));
    code_.line("{};", layout_.slots == 1 ? "BARRIER()" : fmt::format("meet(slot + 1, {})", layout_.lanes));
    for (size_t n = 0; n < reductions.size(); ++n) {
      const int i = reductions[n];
      // Each warp combines the row's warps for itself.
      const auto readers = static_cast<int64_t>(std::bit_ceil<uint64_t>(warps));
      code_.line("{0} = THREAD % {1} < {2} ? table[side][{3}][slot * {2} + THREAD % {1}] : {4};", totalOf(i),
                 readers, warps, n, identityText(combinerOf(i)));
      shuffle(combinerOf(i), totalOf(i), readers);
    }
    code_.line("side ^= 1;");
  }

  /// Writes the block's share of one tally to the workspace, and returns where all the shares are.
  int64_t publishShare(size_t output, Prim combine, bool columns) {
    const int64_t cells = columns ? rows_.length() : 1;
    const int64_t height = columns ? layout_.slots : layout_.threads() / warp;
    sharedBytes_ = std::max(sharedBytes_, byteSize(DType::f32, cells * height));
    code_.line("BARRIER();");
    if (columns) {
      forEachPiece(Corner(tile_.size()), [&](const Piece& piece, size_t number) {
        for (int64_t e = 0; e < layout_.width; ++e) {
          code_.line("if ({}) ((f32*)space)[slot * {} + {} * {} + {}] = {};", piece.inside, cells,
                     piece.number, layout_.width, e, tallyName(output, number, e));
        }
      });
    } else {
      shuffle(combine, tallyName(output, 0, 0), warp);
      code_.line("if (THREAD % 32 == 0) ((f32*)space)[THREAD / 32] = {};", tallyName(output, 0, 0));
    }
    const int64_t offset = routine_.reserve(byteSize(DType::f32, layout_.blocks * cells));
    code_.line(
        "BARRIER();\nfor (u32 cell = THREAD; cell < {0}; cell += THREADS) {{\nf32 share = "
        "((f32*)space)[cell];\n"
        "for (u32 n = 1; n < {1}; ++n) {{ const f32 other = ((f32*)space)[n * {0} + cell]; share = {2}; }}\n"
        "((f32*)(ARGUMENT({3}) + {4}))[(u64)BLOCK * {0} + cell] = share;\n}}",
        cells, height, combined(combine, "share", "other"), routine_.workspaceArgument(), offset);
    return offset;
  }

  /// Finishes the tallies that have a total for each column, or those that have just one.
  void publish(bool columns) {
    Nest finish;
    const auto ofRow = [&](const Dims& all, Dims some) {
      for (int axis = 0; columns && axis < all.size(); ++axis) {
        if (nest_.reduced[axis] == 1) some.push_back(all[axis]);
      }
      return some;
    };
    finish.shape = ofRow(nest_.shape, {layout_.blocks});
    finish.reduced = Dims::filled(finish.shape.size(), 0).with(0, 1);
    ExprBuilder builder;
    Scalars totals;
    for (size_t i = 0; i < nest_.outputs.size(); ++i) {
      const std::optional<Prim> combine = rows_.tallies[i];
      if (!combine || rows_.variesInRow(nest_.outputs[i]) != columns) continue;
      totals.push_back(builder.reduce(*combine, builder.input(static_cast<int>(totals.size()), DType::f32)));
      finish.inputs.push_back({DType::f32, denseStrides(finish.shape), bufferAlignment,
                               routine_.workspaceArgument(), publishShare(i, *combine, columns)});
      finish.outputs.push_back(nest_.outputs[i]);
      finish.outputs.back().strides = ofRow(nest_.outputs[i].strides, {0});
    }
    if (totals.empty()) return;
    finish.body = builder.finish(totals).expr;
    addStep(routine_, finish, target_);
  }

  const Rows& rows_;
  const Layout& layout_;
  const Target& target_;
  codegen::Routine routine_;
  /// As `rows_`, but a staged input is its row in shared memory.
  Nest nest_;
  std::vector<int> stages_;
  Dims tile_;
  codegen::Code code_;
  codegen::Values values_;
  Corner row_;
  int64_t sharedBytes_ = 0;
};

}  // namespace

bool areManyRows(int64_t rows, int64_t length, const Target& target) {
  return rows >= target.processors && rows * length >= int64_t{1} << 18;
}

bool claimRows(Call& call, const Target& target) {
  const std::vector<Layout> layouts = layoutsOf(Rows(call), call.op == &talliedLoopOp, target);
  if (!layouts.empty() && layouts[0].staged) call.attrs = call.attrs.with(overwritesInputs, int64_t{1});
  return !layouts.empty();
}

std::vector<codegen::Routine> generateRows(const Call& call, const Target& target) {
  const Rows rows(call);
  std::vector<codegen::Routine> routines;
  for (const Layout& layout : layoutsOf(rows, call.op == &talliedLoopOp, target))
    routines.push_back(Writer(call, rows, layout, target).write());
  return routines;
}

}  // namespace trestle::cuda
