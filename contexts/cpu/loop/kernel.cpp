// Runs tile programs: every map, reduction and fused group on the cpu engine.
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "contexts/cpu/loop/program.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"
#include "graph/ops/elementwise.h"

namespace trestle::cpu {
namespace {

using Kind = Step::Kind;

/// An accumulator adds at most this many terms in a row, which keeps long sums accurate.
constexpr int64_t longestChunk = 256;

/// Steps touch one tensor at a time, in bursts, so the processor does not fetch ahead by itself.
template <bool writes>
void prefetchAfter(const std::byte* tile, int64_t length, const Step& step, int64_t elementBytes) {
  const int64_t bytes = length * elementBytes;
  const int64_t distance = step.lead > 0 ? step.lead * elementBytes : 4096;
#pragma GCC unroll 4
  for (int64_t at = 0; at < bytes; at += cacheLine) __builtin_prefetch(tile + distance + at, writes ? 1 : 0);
}

/// Where an access has got to.
struct Cursor {
  std::byte* tensor;
  /// In elements: of the tile, and from one tile to the next along the fastest swept axis.
  int64_t offset;
  int64_t pitch;
  /// Whether steps can work on the tensor's own memory.
  bool isDirect;
  /// The offsets of the tiles that its panel holds.
  Range panel;
  /// Whether the tensor is also an output, so that other workers may be writing next to the tile.
  bool isWritten = false;
};

/// One worker's state while it runs a program.
class Interpreter {
 public:
  static int64_t bytesFor(const TileProgram& program) {
    return program.registerBytes + (program.values * static_cast<int64_t>(sizeof(std::byte*))) +
           (std::ssize(program.accesses) * static_cast<int64_t>(sizeof(Cursor)));
  }

  Interpreter(const TileProgram& program, void* const* inputs, void* const* outputs, std::byte* memory)
      : program_(program),
        tiling_(program.tiling),
        registers_(memory),
        values_(reinterpret_cast<std::byte**>(memory + program.registerBytes)),
        cursors_(reinterpret_cast<Cursor*>(values_ + program.values), program.accesses.size()),
        origin_(Dims::filled(tiling_.shape.size(), 0)) {
    for (size_t i = 0; i < cursors_.size(); ++i) {
      const TileProgram::Access& access = program.accesses[i];
      void* const tensor =
          access.move == nullptr ? nullptr : (access.isOutput ? outputs : inputs)[access.number];
      if (access.isOutput) noteOutput(tensor, cursors_.first(i));
      const int64_t axis = tiling_.sweptAxes.empty() ? 0 : tiling_.sweptAxes[-1];
      cursors_[i] = {static_cast<std::byte*>(tensor), 0, access.strides[axis] * tiling_.extents[axis],
                     access.runs.isContiguous() && std::ranges::none_of(access.hazards, [&](int input) {
                       return inputs[input] == tensor;
                     })};
    }
    run(program.once);
  }

  void begin(int64_t sweep, const TileProgram::Phase& phase) {
    tiling_.seek(origin_, tiling_.outerAxes, sweep);
    for (const int64_t axis : tiling_.sweptAxes) origin_[axis] = 0;
    locate();
    run(phase.before);
  }

  /// Follows `begin`.
  void sweep(const TileProgram::Phase& phase, Range tiles) {
    if (phase.eachTile.empty()) return;
    if (program_.descent != nullptr) {
      descend(phase.eachTile[0], tiles);
      return;
    }
    if (tiles.first > 0) {
      tiling_.seek(origin_, tiling_.sweptAxes, tiles.first);
      locate();
    }
    for (int64_t tile = tiles.first; tile < tiles.last; ++tile) {
      runTile(phase);
      if (tile + 1 == tiles.last) break;
      tiling_.advance(origin_, tiling_.sweptAxes);
      if (tiling_.sweptAxes.empty() || origin_[tiling_.sweptAxes[-1]] == 0) {
        locate();
      } else {
        for (Cursor& cursor : cursors_) cursor.offset += cursor.pitch;
      }
    }
  }

  std::byte* registerOf(const Step& step) const { return registers_ + step.home; }

 private:
  void noteOutput(const void* tensor, std::span<Cursor> earlier) {
    bool isInput = false;
    for (Cursor& cursor : earlier) {
      if (cursor.tensor == tensor) isInput = cursor.isWritten = true;
    }
    isInPlace_ = isInPlace_ && isInput;
  }

  void descend(const Step& total, Range tiles) {
    const int64_t axis = tiling_.sweptAxes[-1];
    const auto rowsOf = [&](int access) { return Rows{addressOf(access), cursors_[access].pitch}; };
    for (int64_t rows = 0; tiles.size() > 0; tiles.first += rows) {
      tiling_.seek(origin_, tiling_.sweptAxes, tiles.first);
      locate();
      rows = std::min(tiles.size(), tiling_.shape[axis] - origin_[axis]);
      program_.descent(registerOf(total), rowsOf(program_.descended.front()),
                       rowsOf(program_.descended.back()), rows, tiling_.lengthAt(origin_));
    }
  }

  void runTile(const TileProgram::Phase& phase) {
    const int64_t length = tiling_.lengthAt(origin_);
    const std::span steps(phase.eachTile);
    size_t next = 0;
    for (const Relay& relay : phase.relays) {
      isRelaying_ = (length & (relay.grain - 1)) == 0;
      if (!isRelaying_) break;
      run(steps.subspan(next, relay.first - next), length);
      for (const size_t number : relay.stored)
        values_[steps[number].value] = destinationOf(steps[number], length);
      relay.run(&relay.legs[isInPlace_ ? relay.outputFetches : 0], values_, length);
      next = relay.last;
    }
    run(steps.subspan(next), length);
  }

  void run(std::span<const Step> steps) { run(steps, tiling_.lengthAt(origin_)); }

  void run(std::span<const Step> steps, int64_t length) {
    for (const Step& step : steps) {
      switch (step.kind) {
        case Kind::constant: fill(step, step.bits); break;
        case Kind::position: enumerate(step); break;
        case Kind::load: load(step, length); break;
        case Kind::compute: compute(step, step.isCompact ? length / tiling_.width : length); break;
        case Kind::accumulate: accumulate(step, length); break;
        case Kind::collapse: collapse(step, length); break;
        case Kind::store: store(step, step.isCompact ? length / tiling_.width : length); break;
      }
    }
  }

  void locate() {
    for (size_t i = 0; i < cursors_.size(); ++i) {
      cursors_[i].offset = std::inner_product(origin_.begin(), origin_.end(),
                                              program_.accesses[i].strides.begin(), int64_t{0});
      cursors_[i].panel = {};
    }
  }

  std::byte* addressOf(int access) const {
    return cursors_[access].tensor + (cursors_[access].offset * program_.accesses[access].elementBytes);
  }

  /// `bits` holds one element, at its lowest address.
  void fill(const Step& step, uint64_t bits) {
    values_[step.value] = registerOf(step);
    visit(step.dtype, [&]<class T>(T element) {
      std::memcpy(static_cast<void*>(&element), &bits, sizeof(T));
      std::fill_n(reinterpret_cast<T*>(registerOf(step)),
                  step.isFlat ? blockLength : roundUp(tiling_.length, blockLength), element);
    });
  }

  /// Arithmetic reads whole blocks, so the last one must hold values past the tile's end.
  void clearTail(const Step& step, int64_t length) const {
    if (length % blockLength == 0) return;
    std::memset(registerOf(step) + byteSize(step.dtype, length), 0,
                byteSize(step.dtype, blockLength - (length % blockLength)));
  }

  void spread(const Step& step, const std::byte* element) {
    uint64_t bits = 0;
    visit(step.dtype, [&]<class T>(T) { std::memcpy(&bits, element, sizeof(T)); });
    fill(step, bits);
  }

  void enumerate(const Step& step) {
    const TileProgram::Access& access = program_.accesses[step.access];
    const int64_t first = cursors_[step.access].offset;
    if (step.isFlat) {
      fill(step, first);
      return;
    }
    tilePrimitives().enumerate(reinterpret_cast<int64_t*>(values_[step.value] = registerOf(step)), first,
                               access.runs);
    clearTail(step, tiling_.length);
  }

  bool fetchesFor(const Step& step) const { return !tiling_.isLight && (!isRelaying_ || !step.isFetched); }

  /// Arithmetic reads whole blocks, and so past the end of a ragged tile.
  bool canReadDirectly(int access, int64_t length) const {
    const Cursor& cursor = cursors_[access];
    const int64_t read = roundUp(length, blockLength);
    return cursor.isDirect && (read == length || !cursor.isWritten) &&
           cursor.offset + read <= program_.accesses[access].extent;
  }

  void load(const Step& step, int64_t length) {
    const TileProgram::Access& access = program_.accesses[step.access];
    std::byte* const address = addressOf(step.access);
    if (step.isFlat) {
      spread(step, address);
    } else if (canReadDirectly(step.access, length)) {
      values_[step.value] = address;
      if (fetchesFor(step)) prefetchAfter<false>(address, length, step, access.elementBytes);
    } else if (access.transposition != nullptr) {
      loadFromPanel(step, length);
    } else {
      access.move(values_[step.value] = registerOf(step), address, access.runs, length);
      clearTail(step, length);
    }
  }

  void loadFromPanel(const Step& step, int64_t length) {
    const TileProgram::Access& access = program_.accesses[step.access];
    Cursor& cursor = cursors_[step.access];
    const int64_t pitch = roundUp(tiling_.length, blockLength);
    std::byte* const panel = registers_ + access.panel;
    if (cursor.offset >= cursor.panel.last) {
      const int64_t axis = tiling_.sweptAxes[-1];
      if (cursor.panel.size() == 0 && length < pitch)
        std::memset(panel, 0, panelRows * pitch * access.elementBytes);
      cursor.panel = {cursor.offset,
                      cursor.offset + std::min(panelRows, tiling_.shape[axis] - origin_[axis])};
      access.transposition(panel, pitch, addressOf(step.access), access.runs.stride, cursor.panel.size(),
                           length);
    }
    values_[step.value] = panel + ((cursor.offset - cursor.panel.first) * pitch * access.elementBytes);
  }

  std::byte* destinationOf(const Step& step, int64_t length) const {
    if (step.access < 0 || !cursors_[step.access].isDirect || length % blockLength != 0)
      return registerOf(step);
    std::byte* const out = addressOf(step.access);
    if (fetchesFor(step)) prefetchAfter<true>(out, length, step, program_.accesses[step.access].elementBytes);
    return out;
  }

  void compute(const Step& step, int64_t length) {
    Argument arguments[mostArguments];
    for (int a = 0; a < step.arity; ++a) arguments[a] = {values_[step.arguments[a]], step.steps[a]};
    const int64_t whole = length & -blockLength;
    if (whole == length || whole == 0 || step.argumentBytes == 0 || !cursors_[step.access].isDirect) {
      step.compute(values_[step.value] = destinationOf(step, length), arguments,
                   step.isFlat ? blockLength : length);
      return;
    }
    // Only the ragged end of the tile goes through the register.
    std::byte* const out = values_[step.value] = destinationOf(step, whole);
    step.compute(out, arguments, whole);
    for (int a = 0; a < step.arity; ++a)
      arguments[a].data = values_[step.arguments[a]] + (step.steps[a] == 0 ? 0 : whole * step.argumentBytes);
    step.compute(registerOf(step), arguments, blockLength);
    const int64_t bytes = program_.accesses[step.access].elementBytes;
    std::memcpy(out + (whole * bytes), registerOf(step), (length - whole) * bytes);
  }

  const void* factorsOf(const Step& step) const {
    return step.arity > 1 ? values_[step.arguments[1]] : nullptr;
  }

  void accumulate(const Step& step, int64_t length) {
    if (tiling_.condenses) {
      step.reducer.condense(registerOf(step), values_[step.arguments[0]], factorsOf(step), length);
    } else {
      step.reducer.accumulate(registerOf(step), values_[step.arguments[0]], length);
    }
  }

  void collapse(const Step& step, int64_t length) {
    if (tiling_.condenses) length = blockLength;
    const int64_t width = std::min(tiling_.width, length);
    std::byte* const out = values_[step.value] = registerOf(step);
    if (tiling_.reducesAlongWidth) {
      step.reducer.acrossRows(out, values_[step.arguments[0]], factorsOf(step), length / width, width,
                              !step.isCompact && !step.isFlat);
    } else {
      step.reducer.acrossColumns(out, values_[step.arguments[0]], length / width, width);
    }
    clearTail(step, step.isCompact ? length / width : length);
    if (step.isFlat) spread(step, registerOf(step));
  }

  void store(const Step& step, int64_t length) {
    const TileProgram::Access& access = program_.accesses[step.access];
    std::byte* const address = addressOf(step.access);
    const std::byte* value = values_[step.arguments[0]];
    if (value == address) return;
    if (cursors_[step.access].isDirect && fetchesFor(step))
      prefetchAfter<true>(address, length, step, access.elementBytes);
    access.move(address, value, access.runs, length);
  }

  const TileProgram& program_;
  const Tiling& tiling_;
  std::byte* registers_;
  /// Where each value is at present.
  std::byte** values_;
  /// For each access.
  std::span<Cursor> cursors_;
  Dims origin_;
  bool isRelaying_ = false;
  /// Whether every output is also an input.
  bool isInPlace_ = true;
};

double cyclesOf(const Loop& loop) {
  constexpr double perInstruction = 0.12;
  constexpr double perFunction = 8;
  constexpr double perLeap = 6;
  double instructions = 2;
  for (const Instr& instr : loop.body.code) {
    const bool isFunction = instr.prim == Prim::pow || (instr.prim >= Prim::exp && instr.prim <= Prim::log10);
    instructions += isFunction ? perFunction : 1;
  }
  for (const auto* accesses : {&loop.inputs, &loop.outputs}) {
    for (const Loop::Access& access : *accesses) {
      instructions += access.strides[-1] > 1 ? perLeap : 0;
      instructions += access.dtype != DType::f32 && access.strides[-1] != 0 ? 1 : 0;
    }
  }
  return static_cast<double>(loop.shape.count()) * instructions * perInstruction;
}

/// One loop of a call. Its work comes in units: a unit is a chunk of a sweep.
struct Part {
  Part(const Loop& loop, size_t firstInput, size_t firstOutput)
      : program(loop), firstInput(firstInput), firstOutput(firstOutput) {
    const Tiling& tiling = program.tiling;
    chunks = tiling.sweepLength;
    if (!tiling.accumulates) return;
    // The cut depends on the shape alone, so the sums are the same with any number of threads.
    constexpr int64_t enoughUnits = 64;
    const int64_t shortestChunk =
        program.descent != nullptr ? std::max<int64_t>(32, 32768 / tiling.length) : 16;
    // Starting and combining a chunk costs about three tiles, so past a few chunks they grow longer first.
    int64_t most = tiling.sweepLength / shortestChunk;
    if (program.descent != nullptr) most = static_cast<int64_t>(std::bit_floor<uint64_t>(most));
    const int64_t wanted = std::min({enoughUnits / tiling.sweeps, most, std::max(enoughUnits / 4, most / 4)});
    chunks = loop.passes() > 1 ? 1 : std::max(wanted, divideUp(tiling.sweepLength, longestChunk));
    for (const Step& step : program.phases[0].eachTile) {
      if (chunks > 1 && step.kind == Kind::accumulate) totals.push_back(step);
    }
  }

  int64_t units() const { return program.tiling.sweeps * chunks; }

  TileProgram program;
  size_t firstInput;
  size_t firstOutput;
  int64_t chunks = 1;
  /// If the chunks of a sweep accumulate apart: the steps that do, and for each what the units leave.
  std::vector<Step> totals;
  std::vector<Scratch<std::byte>> partials;
};

class LoopKernel final : public Kernel {
 public:
  LoopKernel(const Call& call, int threads) {
    double cycles = 0;
    int64_t bytes = 0;
    size_t inputs = 0;
    size_t outputs = 0;
    for (const Call& piece : call.op == &togetherOp ? call.parts : std::vector{call}) {
      const Loop loop(piece);
      Part& part = parts_.emplace_back(loop, inputs, outputs);
      for (const Step& total : part.totals)
        part.partials.emplace_back(workspaceBytes, byteSize(total.dtype, part.program.tiling.totals()),
                                   part.units());
      inputs += piece.inputs.size();
      outputs += piece.outputs.size();
      cycles += cyclesOf(loop);
      bytes = std::max(bytes, Interpreter::bytesFor(part.program));
    }
    workers_ = workersFor(threads, cycles);
    isOnStack_ = std::cmp_less_equal(bytes, sizeof(Stack));
    if (!isOnStack_) memory_ = {workspaceBytes, bytes, workers_};
  }

  void run(const Launch& launch) override {
    parallel(workers_, [&](int worker) {
      // Shares rotate, so that parts too small to divide do not all fall to one worker.
      int64_t turn = worker;
      for (const Part& part : parts_) {
        const Range units{0, part.units()};
        runUnits(part, launch, worker, workers_ == 1 ? units : units.share(turn % workers_, workers_));
        turn += part.units() < workers_ ? 1 : 0;
      }
    });
    for (const Part& part : parts_) {
      if (part.totals.empty()) continue;
      const Range sweeps{0, part.program.tiling.sweeps};
      const int workers = sweeps.size() > 1 ? workers_ : 1;
      parallel(workers,
               [&](int worker) { finishSweeps(part, launch, worker, sweeps.share(worker, workers)); });
    }
  }

 private:
  /// Most programs fit in this, which spares an eager op the taking of a workspace.
  struct alignas(cacheLine) Stack {
    std::byte bytes[32 << 10];
  };

  Interpreter interpreterOf(const Part& part, const Launch& launch, int worker, Stack& stack) const {
    return {part.program, launch.inputs.data() + part.firstInput, launch.outputs.data() + part.firstOutput,
            isOnStack_ ? stack.bytes : memory_.in(launch.workspace, worker)};
  }

  void runUnits(const Part& part, const Launch& launch, int worker, Range units) const {
    if (units.size() == 0) return;
    Stack stack;
    Interpreter interpreter = interpreterOf(part, launch, worker, stack);
    const Tiling& tiling = part.program.tiling;
    const Range tiles{0, tiling.sweepLength};
    for (int64_t unit = units.first; unit < units.last;) {
      const int64_t sweep = unit / part.chunks;
      const int64_t chunk = unit % part.chunks;
      if (!tiling.accumulates) {
        const Range run = tiles.piece(chunk, units.last - unit);
        interpreter.begin(sweep, part.program.phases[0]);
        interpreter.sweep(part.program.phases[0], run);
        unit += run.size();
        continue;
      }
      for (const TileProgram::Phase& phase : part.program.phases) {
        interpreter.begin(sweep, phase);
        interpreter.sweep(phase, tiles.share(chunk, part.chunks));
        if (!part.totals.empty()) break;
      }
      for (size_t i = 0; i < part.totals.size(); ++i) {
        std::memcpy(part.partials[i].in(launch.workspace, unit), interpreter.registerOf(part.totals[i]),
                    byteSize(part.totals[i].dtype, tiling.totals()));
      }
      ++unit;
    }
  }

  /// Combines the chunks' totals in pairs, and computes what follows from them.
  void finishSweeps(const Part& part, const Launch& launch, int worker, Range sweeps) const {
    Stack stack;
    Interpreter interpreter = interpreterOf(part, launch, worker, stack);
    const int64_t length = part.program.tiling.totals();
    for (int64_t sweep = sweeps.first; sweep < sweeps.last; ++sweep) {
      interpreter.begin(sweep, part.program.phases[0]);
      for (size_t i = 0; i < part.totals.size(); ++i) {
        const auto partial = [&](int64_t chunk) {
          return part.partials[i].in(launch.workspace, (sweep * part.chunks) + chunk);
        };
        const auto accumulate = part.totals[i].reducer.accumulate;
        for (int64_t gap = 1; gap < part.chunks; gap *= 2) {
          for (int64_t chunk = 0; chunk + gap < part.chunks; chunk += 2 * gap)
            accumulate(partial(chunk), partial(chunk + gap), length);
        }
        accumulate(interpreter.registerOf(part.totals[i]), partial(0), length);
      }
      interpreter.begin(sweep, part.program.phases[1]);
    }
  }

  std::vector<Part> parts_;
  int workers_ = 1;
  bool isOnStack_ = false;
  Scratch<std::byte> memory_;
};

/// Several passes keep each row on one worker, so the rows must be short, and many unless the job is small.
bool claim(Call& call) {
  if (call.op != &loopOp) return true;
  const Loop loop(call);
  if (loop.passes() == 1) return true;
  const Tiling tiling(loop);
  constexpr int64_t enoughSweeps = 8;
  constexpr int64_t smallJob = 1 << 15;
  return !tiling.accumulates || (tiling.sweepLength <= longestChunk &&
                                 (tiling.sweeps >= enoughSweeps || loop.shape.count() <= smallJob));
}

}  // namespace

KernelRule loopRule() {
  return {claim, [](const Call& call, Stream& stream) {
            return std::make_unique<LoopKernel>(call, threadsOf(stream));
          }};
}

KernelRule encodeRule() {
  return {nullptr, [](const Call& call, Stream& stream) {
            Call cast{&mapOp, copyAttrs(DType::f32), call.inputs, call.outputs};
            cast.outputs[0].dtype = static_cast<DType>(call.attrs.integer("dtype"));
            return std::make_unique<LoopKernel>(cast, threadsOf(stream));
          }};
}

}  // namespace trestle::cpu
