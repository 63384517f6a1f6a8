#include "contexts/codegen/writer.h"

#include <span>

#include "contexts/codegen/values.h"
#include "engine/planner/arena.h"
#include "graph/error.h"

namespace trestle::codegen {
namespace {

/// How the threads that share a row combine their totals: by shuffles within a warp, and then in a table in
/// shared memory, with a column for each of the block's results.
struct Exchange {
  Exchange(const Nest& nest, const Tiling& tiling, const Target& target)
      : spacing(tiling.rowsAdjacent ? tiling.rows : 1),
        inWarp(std::clamp(target.warp / spacing, 1, tiling.lanes)),
        warps(tiling.lanes / inWarp),
        columns(tiling.rows * nest.count(false) / nest.count(false, tiling.tile)),
        readers(std::clamp<int64_t>(tiling.threads() / columns, 1, std::min<int64_t>(tiling.splits, 32))),
        cells(warps > 1 || tiling.splits > 1 ? std::max<int64_t>(warps, readers) * columns : 0) {}

  /// Between the numbers of two threads of one row.
  int spacing;
  int inWarp;
  int warps;
  int64_t columns;
  /// How many threads read each column of the other blocks' results.
  int64_t readers;
  int64_t cells;
};

/// How many of a row's threads share the last stage. Where the totals end up in the table, each takes one
/// point of the tile.
int64_t finishersOf(const Nest& nest, const Tiling& tiling, const Exchange& exchange) {
  const int64_t points = exchange.columns / tiling.rows;
  return exchange.cells > 0 && nest.passes() == 1 && points <= tiling.lanes ? points : 1;
}

/// Where blocks cannot see one another's writes, a split row takes two launches.
enum class Phase : uint8_t { whole, publish, finish };

class Writer {
 public:
  /// A `part` is a map that takes `block`, `first` (its first argument) and `length` (its tiles) from the
  /// code around it, so that maps which differ only in those have the same text.
  Writer(Routine& routine, const Nest& nest, const Tiling& tiling, const Target& target, bool part)
      : routine_(routine),
        nest_(nest),
        tiling_(tiling),
        part_(part),
        exchange_(nest, tiling, target),
        stages_(nest.stages()),
        values_(nest, tiling.tile, code_),
        finishers_(finishersOf(nest, tiling, exchange_)),
        lastTile_(finishers_ > 1 ? Dims::filled(nest.shape.size(), 1) : tiling.tile),
        lastValues_(nest, lastTile_, code_) {
    for (const Instr& instr : nest.body.code) {
      bool varies = false;
      for (int a = 0; a < instr.arity(); ++a) varies = varies || varies_[instr.args[a]];
      if (instr.prim == Prim::input) varies = nest.variesInRow(nest.inputs[instr.immediate.integer]);
      if (instr.prim == Prim::position)
        varies = nest.variesInRow(nest.body.positions[instr.immediate.integer]);
      varies_.push_back(varies && instr.prim != Prim::reduce);
    }
  }

  std::string write(Phase phase = Phase::whole) {
    phase_ = phase;
    declare();
    const Corner corner = lastCorner();
    std::vector<int> outputs;
    std::vector<int> results;
    for (int i = 0; i < std::ssize(nest_.outputs); ++i) {
      if (nest_.variesInRow(nest_.outputs[i])) continue;
      outputs.push_back(i);
      results.push_back(nest_.body.results[i]);
    }
    const auto load = [&, needed = neededBy(results)] {
      for (int i = 0; i < std::ssize(needed); ++i) {
        if (!needed[i] || instr(i).prim != Prim::input) continue;
        for (const Dims& delta : lastValues_.deltas(false)) lastValues_.at(i, {corner, delta});
      }
    };
    // Loading what the last stage needs now hides its latency, if there are registers to spare.
    if (lastValues_.deltas(false).size() <= 8) load();
    for (int pass = 0; pass < nest_.passes(); ++pass) writePass(pass);
    if (phase == Phase::publish) return std::move(code_.text);
    code_.open(fmt::format("if (lane < {}{})", finishers_, active_.empty() ? "" : " && " + active_));
    load();
    for (const int output : outputs) lastValues_.store(output, corner, "");
    code_.close();
    return std::move(code_.text);
  }

 private:
  struct Repeat {
    Corner corner;
    /// Whether it lies inside the row; empty if it always does.
    std::string inside;
  };

  const Instr& instr(int i) const { return nest_.body.code[i]; }
  std::string_view typeOf(int i) const { return toString(instr(i).type); }
  Prim combinerOf(int i) const { return static_cast<Prim>(instr(i).immediate.integer); }
  std::string identityOf(int i) const {
    return constantText(identity(combinerOf(i), instr(i).type), instr(i).type);
  }
  std::string combined(int i, const std::string& a, const std::string& b) const {
    return formulaText(combinerOf(i), instr(i).type, {a, b});
  }
  void compute(int i, const Corner& corner, bool whole) {
    for (const Dims& delta : values_.deltas(whole)) values_.at(i, {corner, delta});
  }

  void declare() {
    code_.line("typedef u{0} idx; typedef i{0} sidx;", nest_.isHuge() ? 64 : 32);
    const auto pointers = [&](const std::vector<Access>& accesses, std::string_view name,
                              std::string_view first) {
      for (size_t i = 0; i < accesses.size(); ++i) {
        code_.line("GLOBAL {0}* const {1}{2} = (GLOBAL {0}*)(ARGUMENT({3}) + {4});",
                   toString(accesses[i].dtype), name, i,
                   part_ ? fmt::format("{} + {}", first, i) : std::to_string(accesses[i].argument),
                   accesses[i].offset);
      }
    };
    pointers(nest_.inputs, "in", "firstInput");
    pointers(nest_.outputs, "out", "firstOutput");
    code_.line("const idx lane = THREAD / {} % {}, slot = THREAD / {} % {};", exchange_.spacing,
               tiling_.lanes, tiling_.rowsAdjacent ? 1 : tiling_.lanes, tiling_.rows);
    const int64_t rowBlocks = tiling_.rowBlocks(nest_);
    if (!part_ && tiling_.backwards)
      code_.line("const idx block = {} - BLOCK;", (rowBlocks * tiling_.splits) - 1);
    if (!part_ && !tiling_.backwards) code_.line("const idx block = BLOCK;");
    code_.line("const idx rowBlock = block % {0}, split = {1} * block / {0};", rowBlocks,
               part_ || tiling_.splits > 1 ? 1 : 0);
    // Threads past the last row repeat the first, so that all reach the barriers, but store nothing.
    std::string row = code_.define("idx", fmt::format("rowBlock * {} + slot", tiling_.rows));
    const int64_t rows = nest_.count(false, tiling_.tile);
    if (rows % tiling_.rows != 0) {
      active_ = code_.define("bool", fmt::format("{} < {}", row, rows));
      row = code_.define("idx", fmt::format("{} ? {} : 0", active_, row));
    }
    row_ = Corner(nest_.shape.size());
    unravel(row, false, row_);
  }

  Corner lastCorner() {
    Corner corner = row_;
    int64_t inner = 1;
    for (int axis = nest_.shape.size() - 1; axis >= 0 && finishers_ > 1; --axis) {
      if (nest_.reduced[axis] == 1 || tiling_.tile[axis] == 1) continue;
      corner[axis] =
          code_.define("idx", fmt::format("{} + lane / {} % {}", row_[axis].empty() ? "0" : row_[axis], inner,
                                          tiling_.tile[axis]));
      inner *= tiling_.tile[axis];
    }
    return corner;
  }

  /// Fills in the reduced or the kept axes of the corner of the tile with this number.
  void unravel(const std::string& number, bool reduced, Corner& corner) {
    const int64_t total = nest_.count(reduced, tiling_.tile);
    int64_t inner = 1;
    for (int axis = nest_.shape.size() - 1; axis >= 0; --axis) {
      const int64_t tiles = nest_.shape[axis] / tiling_.tile[axis];
      if ((nest_.reduced[axis] == 1) != reduced || tiles == 1) continue;
      const std::string wrap = inner * tiles == total ? "" : fmt::format(" % {}", tiles);
      corner[axis] =
          code_.define("idx", fmt::format("{} / {}{} * {}", number, inner, wrap, tiling_.tile[axis]));
      inner *= tiles;
    }
  }

  /// The tiles that a thread works on at once, from number `start` on.
  std::vector<Repeat> repeatsFrom(const std::string& start, bool looping) {
    const int64_t length = nest_.count(true, tiling_.tile);
    const bool ragged = part_ || length % (int64_t{tiling_.lanes} * tiling_.repeats) != 0;
    std::vector<Repeat> repeats;
    for (int i = 0; i < tiling_.repeats; ++i) {
      Repeat repeat{row_};
      std::string number = code_.define("idx", fmt::format("{} + {}", start, i * tiling_.lanes));
      if (ragged && (i > 0 || !looping)) {
        repeat.inside = code_.define("bool", number + " < " + (part_ ? "length" : std::to_string(length)));
        number = code_.define("idx", fmt::format("{} ? {} : 0", repeat.inside, number));
      }
      unravel(number, true, repeat.corner);
      // If all land on one place along the last axis, what is broadcast along the others is loaded once.
      if (i > 0 && nest_.shape.size() > 1 && tiling_.lanes % (nest_.shape[-1] / tiling_.tile[-1]) == 0)
        repeat.corner.back() = repeats[0].corner.back();
      repeats.push_back(std::move(repeat));
    }
    return repeats;
  }

  /// Marks what these instructions read, as far back as the reductions.
  std::vector<bool> neededBy(const std::vector<int>& roots) const {
    std::vector<bool> needed(stages_.size());
    for (const int root : roots) needed[root] = true;
    for (int i = static_cast<int>(needed.size()) - 1; i >= 0; --i) {
      for (int a = 0; needed[i] && instr(i).prim != Prim::reduce && a < instr(i).arity(); ++a)
        needed[instr(i).args[a]] = true;
    }
    return needed;
  }

  void writePass(int pass) {
    std::vector<int> reductions;
    std::vector<int> outputs;
    std::vector<int> roots;
    for (int i = 0; i < std::ssize(stages_); ++i) {
      if (instr(i).prim != Prim::reduce || stages_[i] != pass + 1) continue;
      reductions.push_back(i);
      roots.push_back(instr(i).args[0]);
      for (const Dims& delta : values_.deltas(false))
        code_.line("{} {} = {};", typeOf(i), values_.accumulator(i, delta), identityOf(i));
    }
    for (int i = 0; i < std::ssize(nest_.outputs); ++i) {
      if (!nest_.variesInRow(nest_.outputs[i]) || stages_[nest_.body.results[i]] != pass) continue;
      outputs.push_back(i);
      roots.push_back(nest_.body.results[i]);
    }
    if (phase_ == Phase::finish) {
      combineLanes(reductions);
      return;
    }
    const std::vector<bool> needed = neededBy(roots);

    const int64_t perBlock = int64_t{tiling_.lanes} * tiling_.repeats;
    const std::string start = fmt::format("split * {} + lane", perBlock);
    const bool looping = tiling_.rounds(nest_) > 1 || tiling_.stretch > 0;
    if (looping) {
      for (int i = 0; i < std::ssize(needed); ++i) {
        if (needed[i] && !varies_[i]) compute(i, row_, false);
      }
      code_.line("#pragma unroll 1");
      code_.open(tiling_.stretch > 0
                     ? stretchLoop()
                     : fmt::format("for (idx start = {}; start < {}; start += {})", start,
                                   nest_.count(true, tiling_.tile), perBlock * tiling_.splits));
    }
    const std::vector<Repeat> repeats = repeatsFrom(looping ? "start" : start, looping);
    // All loads come before any store: they overlap, and an output may be one of the inputs.
    for (const Repeat& repeat : repeats) {
      for (int i = 0; i < std::ssize(needed); ++i) {
        if (needed[i] && instr(i).prim == Prim::input) compute(i, repeat.corner, true);
      }
    }
    for (const Repeat& repeat : repeats) consume(repeat, reductions, outputs);
    if (looping) code_.close();
    if (!reductions.empty()) combineLanes(reductions);
  }

  std::string stretchLoop() const {
    return fmt::format("for (idx start = split * {0}; start < (split + 1) * {0} && start < {1}; ++start)",
                       tiling_.stretch, part_ ? "length" : std::to_string(nest_.count(true, tiling_.tile)));
  }

  void consume(const Repeat& repeat, const std::vector<int>& reductions, const std::vector<int>& outputs) {
    for (const int i : reductions) {
      for (const Dims& delta : values_.deltas(true)) {
        const std::string total = values_.accumulator(i, delta);
        const std::string term = values_.at(instr(i).args[0], {repeat.corner, delta});
        code_.line("{}{} = {};", repeat.inside.empty() ? "" : "if (" + repeat.inside + ") ", total,
                   combined(i, total, term));
      }
    }
    std::vector<std::string> conditions{active_, repeat.inside};
    std::erase(conditions, "");
    for (const int output : outputs) values_.store(output, repeat.corner, join(conditions, " && "));
  }

  /// Calls `action(reduction, accumulator, its column in the table)`.
  template <class Action>
  void forEachTotal(const std::vector<int>& reductions, const Values& values, const Action& action) {
    for (const int i : reductions) {
      int column = 0;
      for (const Dims& delta : values.deltas(false))
        action(i, values.accumulator(i, delta), fmt::format("{} + slot", column++ * tiling_.rows));
    }
  }

  /// Leaves the row's totals in the accumulators of the threads that need them.
  void combineLanes(const std::vector<int>& reductions) {
    for (int distance = 1; distance < exchange_.inWarp; distance *= 2) {
      forEachTotal(reductions, values_, [&](int i, const std::string& total, const std::string&) {
        code_.line("{{ const {} other = SHUFFLE_XOR({}, {}); {} = {}; }}", typeOf(i), total,
                   distance * exchange_.spacing, total, combined(i, total, "other"));
      });
    }
    if (exchange_.cells == 0) return;
    for (const int i : reductions) code_.line("SHARED {} table{}[{}];", typeOf(i), i, exchange_.cells);
    code_.open(fmt::format("if (lane % {} == 0)", exchange_.inWarp));
    forEachTotal(reductions, values_, [&](int i, const std::string& total, const std::string& column) {
      code_.line("table{}[lane / {} * {} + {}] = {};", i, exchange_.inWarp, exchange_.columns, column, total);
    });
    code_.close();
    code_.line("BARRIER();");
    if (tiling_.splits > 1) combineBlocks(reductions);
    if (phase_ == Phase::publish) return;
    fold(reductions, "table", tiling_.splits > 1 ? exchange_.readers : exchange_.warps, "table", 1);
    code_.line("BARRIER();");
    forEachTotal(reductions, lastValues_, [&](int i, const std::string& total, const std::string& column) {
      code_.line("{} = table{}[lane % {} * {} + {}];", total, i, finishers_, tiling_.rows, column);
    });
  }

  /// Folds `height` lines of the arrays named `from` into `lines` lines of those named `to`.
  void fold(const std::vector<int>& reductions, std::string_view from, int64_t height, std::string_view to,
            int64_t lines) {
    const int64_t cells = lines * exchange_.columns;
    const int64_t end = height * exchange_.columns;
    code_.line("#pragma unroll 1");
    code_.open(fmt::format("for (u32 cell = THREAD; cell < {}; cell += THREADS)", cells));
    for (const int i : reductions) code_.line("{} folded{} = {};", typeOf(i), i, identityOf(i));
    code_.line("#pragma unroll {}", std::min<int64_t>(divideUp(height, lines), 16));
    code_.open(fmt::format("for (u32 n = 0; n < {}; ++n)", divideUp(height, lines)));
    for (const int i : reductions) {
      std::string term = fmt::format("{}{}[cell + n * {}]", from, i, cells);
      if (from == "all") term = "FRESH(&" + term + ")";
      if (end % cells != 0)
        term = fmt::format("cell + n * {} < {} ? {} : {}", cells, end, term, identityOf(i));
      const std::string name = code_.define(typeOf(i), term);
      code_.line("folded{} = {};", i, combined(i, fmt::format("folded{}", i), name));
    }
    code_.close();
    for (const int i : reductions) code_.line("{}{}[cell] = folded{};", to, i, i);
    code_.close();
  }

  /// Every block publishes its totals. Only the last of a row's blocks goes on, with them all in its table.
  void combineBlocks(const std::vector<int>& reductions) {
    const int64_t perRowBlock = tiling_.splits * exchange_.columns;
    for (const int i : reductions) {
      code_.line("GLOBAL {0}* const all{1} = (GLOBAL {0}*)(ARGUMENT({2}) + {3}) + rowBlock * {4};", typeOf(i),
                 i, routine_.workspaceArgument(),
                 routine_.reserve(byteSize(instr(i).type, tiling_.rowBlocks(nest_) * perRowBlock)),
                 perRowBlock);
      code_.line("GLOBAL {0}* const own{1} = all{1} + split * {2};", typeOf(i), i, exchange_.columns);
    }
    if (phase_ != Phase::finish) fold(reductions, "table", exchange_.warps, "own", 1);
    if (phase_ == Phase::publish) return;
    if (phase_ == Phase::whole) awaitOthers();
    fold(reductions, "all", tiling_.splits, "table", exchange_.readers);
    code_.line("BARRIER();");
  }

  void awaitOthers() {
    code_.line(
        "SHARED bool isLast;\nBARRIER();\nif (THREAD == 0) {{\nFENCE();\n"
        "isLast = COUNT_UP((GLOBAL u32*)ARGUMENT({0}) + {1} + rowBlock, {2}) == {2};\nFENCE();\n}}\n"
        "BARRIER();\nif (!isLast) return;",
        routine_.countersArgument(), routine_.counters, tiling_.splits - 1);
    routine_.counters += tiling_.rowBlocks(nest_);
  }

  Routine& routine_;
  const Nest& nest_;
  const Tiling& tiling_;
  bool part_;
  Phase phase_ = Phase::whole;
  Exchange exchange_;
  std::vector<int> stages_;
  /// For each instruction, whether it changes within a row.
  std::vector<bool> varies_;
  Code code_;
  Values values_;
  int64_t finishers_;
  Dims lastTile_;
  Values lastValues_;

  Corner row_;
  /// Whether the thread's row exists; empty if all do.
  std::string active_;
};

struct Part {
  int64_t firstBlock;
  std::string settings;
};

/// A binary search for the part that this block belongs to.
std::string findPart(std::span<const Part> parts) {
  if (parts.size() == 1) return parts[0].settings;
  const size_t half = parts.size() / 2;
  return fmt::format("if (BLOCK < {}) {{\n{}}} else {{\n{}}}\n", parts[half].firstBlock,
                     findPart(parts.first(half)), findPart(parts.subspan(half)));
}

}  // namespace

int64_t Routine::reserve(int64_t bytes) {
  return std::exchange(workspaceBytes, workspaceBytes + aligned(bytes));
}

void addStep(Routine& routine, const Nest& nest, Tiling tiling, const Target& target) {
  while (sharedBytes(nest, tiling, target) > target.sharedBytes && tiling.lanes > 1) tiling.lanes /= 2;

  const auto add = [&](Phase phase, int64_t splits) {
    routine.steps.push_back({Writer(routine, nest, tiling, target, false).write(phase),
                             tiling.rowBlocks(nest) * splits, tiling.threads()});
  };
  if (target.coherent || tiling.splits == 1 || std::ranges::max(nest.stages()) == 0) {
    add(Phase::whole, tiling.splits);
    return;
  }
  // Both launches reserve the same part of the workspace.
  const int64_t reserved = routine.workspaceBytes;
  add(Phase::publish, tiling.splits);
  routine.workspaceBytes = reserved;
  add(Phase::finish, 1);
}

void addStep(Routine& routine, const Nest& nest, const Target& target) {
  addStep(routine, nest, tileLoop(nest, target), target);
}

void addMaps(Routine& routine, const std::vector<Nest>& maps, const Target& target) {
  int64_t elements = 0;
  size_t firstInput = 0;
  size_t firstOutput = 0;
  for (const Nest& map : maps) {
    elements += map.shape.count();
    firstOutput += map.inputs.size();
  }
  Source step{.blocks = 0, .threads = std::min(mapThreads, target.threads)};
  std::vector<Part> parts;
  std::map<std::string, size_t> kinds;
  for (const Nest& map : maps) {
    const Tiling tiling = tileMap(map, elements, target);
    const size_t kind =
        kinds.emplace(Writer(routine, map, tiling, target, true).write(), kinds.size()).first->second;
    parts.push_back(
        {step.blocks,
         fmt::format("kind = {}; block = BLOCK - {}; firstInput = {}; firstOutput = {}; length = {};\n", kind,
                     step.blocks, firstInput, firstOutput, map.count(true, tiling.tile))});
    step.blocks += tiling.splits;
    firstInput += map.inputs.size();
    firstOutput += map.outputs.size();
  }
  step.body = "u32 kind, block, firstInput, firstOutput; u64 length;\n" + findPart(parts);
  for (const auto& [text, kind] : kinds)
    step.body += fmt::format("if (kind == {}) {{\n{}return;\n}}\n", kind, text);
  routine.steps.push_back(std::move(step));
}

int64_t sharedBytes(const Nest& nest, const Tiling& tiling, const Target& target) {
  int64_t bytes = 16;
  for (const Instr& instr : nest.body.code) {
    if (instr.prim == Prim::reduce) bytes += byteSize(instr.type, Exchange(nest, tiling, target).cells);
  }
  return bytes;
}

}  // namespace trestle::codegen
