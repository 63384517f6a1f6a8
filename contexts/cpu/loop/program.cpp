#include "contexts/cpu/loop/program.h"

#include <climits>
#include <cstring>

#include "contexts/cpu/gelu.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {
namespace {

using Kind = Step::Kind;

/// A smaller loop has its data in the cache, or is a piece of work whose neighbours belong to other threads.
constexpr int64_t cachedElements = 1 << 14;

uint64_t bitsOf(Number number, DType type) {
  return visit(type, [&]<class T>(T) {
    const T value = isFloat(type) ? convert<T>(number.real) : convert<T>(number.integer);
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(value));
    return bits;
  });
}

class Compiler {
 public:
  Compiler(const Loop& loop, TileProgram& program)
      : loop_(loop), program_(program), tiling_(program.tiling), uses_(loop.body.code.size()) {
    for (int axis = 0; axis < loop.shape.size(); ++axis) {
      if (tiling_.extents[axis] > 1) tileAxes_ |= 1U << axis;
      if (tiling_.sweptAxes.contains(axis)) sweptAxes_ |= 1U << axis;
    }
    for (const Instr& instr : loop.body.code) {
      for (int a = 0; a < instr.arity(); ++a) ++uses_[instr.args[a]];
    }
    for (const int result : loop.body.results) ++uses_[result];
  }

  void compile() {
    program_.phases.resize(tiling_.accumulates ? loop_.passes() + 1 : 1);
    roots_.resize(program_.phases.size());
    for (const Instr& instr : loop_.body.code) lowered_.push_back(lower(instr));
    std::vector<int> stored(loop_.outputs.size());
    for (size_t output = 0; output < stored.size(); ++output) stored[output] = valueToStore(output);
    for (size_t output = 0; output < stored.size(); ++output) addStore(output, stored[output]);
    for (size_t phase = 0; phase < roots_.size(); ++phase) schedule(phase);
    for (TileProgram::Phase& phase : program_.phases) {
      orderForRelays(phase.eachTile, nodes_.size());
      storeDirectly(phase.eachTile);
      for (Step& step : phase.eachTile)
        step.lead = step.access < 0 ? 0 : leadOf(program_.accesses[step.access]);
      shareRegisters(phase.eachTile);
      if (!tiling_.isLight)
        phase.relays = findRelays(phase.eachTile, nodes_.size(), loop_.shape.count() > cachedElements);
    }
    program_.values = static_cast<int>(nodes_.size());
  }

 private:
  /// A step with no place yet. Nodes are numbered like their values.
  struct Node {
    Step step;
    AxisSet axes = 0;
    /// The first phase in which it can run.
    size_t phase = 0;
    bool isPlaced = false;
    /// The narrower node that it is the exact widening of, or -1.
    int stored = -1;
  };

  int add(Step step, const std::vector<int>& arguments, AxisSet axes = 0) {
    Node node{step, axes};
    for (const int argument : arguments) {
      node.step.steps[node.step.arity] = nodes_[argument].step.isFlat ? 0 : blockLength;
      node.step.arguments[node.step.arity++] = argument;
      node.step.isCompact = node.step.isCompact || nodes_[argument].step.isCompact;
      node.phase = std::max(node.phase, nodes_[argument].phase);
      if (step.kind != Kind::collapse) node.axes |= nodes_[argument].axes;
    }
    node.step.value = static_cast<int>(nodes_.size());
    node.step.isFlat = (node.axes & tileAxes_) == 0;
    nodes_.push_back(node);
    return node.step.value;
  }

  int addAccess(int64_t number, const Dims& strides, DType dtype, Move move) {
    program_.accesses.push_back({static_cast<int>(number), strides, byteSize(dtype, 1),
                                 tiling_.runsOf(strides), move, extent(loop_.shape, strides)});
    return static_cast<int>(program_.accesses.size()) - 1;
  }

  void addPanel(TileProgram::Access& access, DType dtype) {
    if (!tiling_.hasPanels || tiling_.sweptAxes.empty() || access.runs.starts.size() > 1 ||
        access.runs.stride <= 1)
      return;
    const int64_t axis = tiling_.sweptAxes[-1];
    if (access.strides[axis] != 1 || tiling_.extents[axis] != 1) return;
    access.transposition = primitives_.transposition(dtype);
    access.panel = newRegister(dtype);
    for (int64_t row = 1; row < panelRows; ++row) newRegister(dtype);
  }

  DType typeOf(int node) const { return nodes_[node].step.dtype; }

  /// A copy as `dtype` that varies along `axes` too.
  int copied(int node, DType dtype, AxisSet axes = 0) {
    return add({.dtype = dtype, .compute = primitives_.conversion(typeOf(node), dtype)}, {node}, axes);
  }
  int converted(int node, DType dtype) {
    if (typeOf(node) == dtype) return node;
    const int stored = nodes_[node].stored;
    if (stored >= 0 && primitives_.conversion(typeOf(stored), dtype) != nullptr)
      return converted(stored, dtype);
    return copied(node, dtype);
  }

  /// To its compute type.
  int widened(int node, DType dtype) {
    const int wide = converted(node, dtype);
    if (wide != node) nodes_[wide].stored = node;
    return wide;
  }

  int lower(const Instr& instr) {
    const int64_t integer = instr.immediate.integer;
    switch (instr.prim) {
      case Prim::constant:
        return add({.kind = Kind::constant, .dtype = instr.type, .bits = bitsOf(instr.immediate, instr.type)},
                   {});
      case Prim::position: {
        const Dims& weights = loop_.body.positions[integer];
        const int access = addAccess(integer, weights, instr.type, nullptr);
        return add({.kind = Kind::position, .dtype = instr.type, .access = access}, {}, axesOf(weights));
      }
      case Prim::input: {
        const auto& [dtype, strides, alignment] = loop_.inputs[integer];
        const int access = addAccess(integer, strides, dtype, primitives_.gather(dtype));
        addPanel(program_.accesses[access], dtype);
        return widened(add({.kind = Kind::load, .dtype = dtype, .access = access}, {}, axesOf(strides)),
                       instr.type);
      }
      case Prim::cast:
        return widened(converted(lowered_[instr.args[0]], static_cast<DType>(integer)), instr.type);
      case Prim::reduce: return lowerReduction(static_cast<Prim>(integer), instr.args[0]);
      default: return lowerFormula(instr);
    }
  }

  /// Nothing unless the next instruction ends a GELU. Beside its gradient, which needs the error function
  /// anyway, it is left as it is.
  std::optional<int> lowerGelu(const Instr& instr) {
    if (instr.prim != Prim::multiply || instr.type != DType::f32) return std::nullopt;
    const std::optional<Gelu> gelu = geluAt(loop_.body, static_cast<int>(lowered_.size()));
    if (!gelu || uses_[gelu->erf] > 1) return std::nullopt;
    const int plain = add({.compute = primitives_.pair(Pair::gelu)}, {lowered_[gelu->argument]});
    if (gelu->factor == 1) return plain;
    const int factor = add({.kind = Kind::constant, .bits = bitsOf({gelu->factor}, DType::f32)}, {});
    return add({.compute = primitives_.formula(Prim::multiply, DType::f32)}, {plain, factor});
  }

  /// If the instruction is `x == 0` on integers, as a float, then x; else -1. As a float, x is still 0 or
  /// not.
  int integerTestedForZero(int number) const {
    const std::vector<Instr>& code = loop_.body.code;
    if (code[number].prim != Prim::cast) return -1;
    const Instr& test = code[code[number].args[0]];
    const Instr& other = code[test.args[1]];
    const bool matches = test.prim == Prim::equal && !isFloat(test.type) && other.prim == Prim::constant &&
                         other.immediate.integer == 0;
    return matches ? test.args[0] : -1;
  }

  /// If the instruction is `x > 0 ? 1 : x < 0 ? -1 : x <= 0 ? 0 : NaN` in f32, then x; else -1.
  int signOf(const Instr& first) const {
    const std::vector<Instr>& code = loop_.body.code;
    const auto is = [&](int number, double value) {
      return code[number].prim == Prim::constant &&
             std::bit_cast<uint64_t>(code[number].immediate.real) == std::bit_cast<uint64_t>(value);
    };
    const int x = code[first.args[0]].args[1];
    const auto gives = [&](const Instr& choice, double value, Prim prim, int side) {
      const Instr& test = code[choice.args[0]];
      return choice.prim == Prim::select && is(choice.args[1], value) && test.prim == prim &&
             test.args[side] == x && is(test.args[1 - side], 0);
    };
    const Instr& second = code[first.args[2]];
    const Instr& third = code[second.args[2]];
    return first.type == DType::f32 && gives(first, 1, Prim::less, 1) && gives(second, -1, Prim::less, 0) &&
                   gives(third, 0, Prim::lessEqual, 0) && is(third.args[2], NAN)
               ? x
               : -1;
  }

  int lowerFormula(const Instr& instr) {
    if (const std::optional<int> gelu = lowerGelu(instr)) return *gelu;
    std::vector<int> arguments(instr.arity());
    AxisSet axes = 0;
    for (size_t a = 0; a < arguments.size(); ++a) {
      arguments[a] = lowered_[instr.args[a]];
      axes |= nodes_[arguments[a]].axes;
    }
    // An argument is absorbed only if that neither repeats its work nor brings it into the sweep.
    const auto absorbs = [&](int a, Prim prim) {
      const DType type = prim == Prim::shiftRight ? DType::u32 : DType::f32;
      return instr.type == type && loop_.body.code[instr.args[a]].prim == prim && uses_[instr.args[a]] == 1 &&
             nodes_[arguments[a]].axes == axes && nodes_[arguments[a]].step.arity == 2;
    };
    const auto paired = [&](Pair pair, int a) {
      const std::array<int, mostArguments> inner = nodes_[arguments[a]].step.arguments;
      arguments.erase(arguments.begin() + a);
      arguments.insert(arguments.begin(), {inner[0], inner[1]});
      return add({.dtype = instr.type, .compute = primitives_.pair(pair)}, arguments);
    };
    if (instr.prim == Prim::add || instr.prim == Prim::subtract) {
      const bool adds = instr.prim == Prim::add;
      if (absorbs(0, Prim::multiply)) return paired(adds ? Pair::multiplyAdd : Pair::multiplySubtract, 0);
      if (absorbs(1, Prim::multiply)) return paired(adds ? Pair::multiplyAdd : Pair::subtractProduct, 1);
    } else if (instr.prim == Prim::bitXor) {
      if (absorbs(1, Prim::shiftRight)) return paired(Pair::shiftXor, 1);
    } else if (instr.prim == Prim::select) {
      if (const int x = signOf(instr); x >= 0)
        return add({.compute = primitives_.pair(Pair::sign)}, {lowered_[x]});
      if (absorbs(0, Prim::less)) return paired(Pair::selectLess, 0);
      if (absorbs(0, Prim::lessEqual)) return paired(Pair::selectLessEqual, 0);
      if (const int mask = integerTestedForZero(instr.args[0]); mask >= 0 && isFloat(instr.type))
        arguments = {converted(lowered_[mask], instr.type), arguments[2], arguments[1]};
    }
    return add({.dtype = instr.type, .compute = primitives_.formula(instr.prim, instr.type)}, arguments);
  }

  /// The nodes to multiply for a sum's terms, if its primitive can do that on the way; else the terms' own.
  std::vector<int> factorsOf(Prim combine, int number) const {
    const Instr& instr = loop_.body.code[number];
    const bool folds =
        tiling_.isLight && tiling_.reducesAlongWidth && (tiling_.condenses || !tiling_.accumulates);
    if (!folds || combine != Prim::add || instr.prim != Prim::multiply || !isFloat(instr.type))
      return {lowered_[number]};
    const std::vector factors{lowered_[instr.args[0]], lowered_[instr.args[1]]};
    return nodes_[factors[0]].step.isFlat || nodes_[factors[1]].step.isFlat ? std::vector{lowered_[number]}
                                                                            : factors;
  }

  void planDescent(Prim combine) {
    for (const int number : tiling_.descends) {
      const Node& node = nodes_[lowered_[number]];
      const Step& load = (node.stored >= 0 ? nodes_[node.stored] : node).step;
      program_.descended.push_back(load.access);
      program_.descent = primitives_.descent(combine, load.dtype, tiling_.descends.size() > 1);
    }
  }

  int lowerReduction(Prim combine, int number) {
    std::vector<int> terms = factorsOf(combine, number);
    const DType dtype = typeOf(terms[0]);
    const AxisSet all = axesOf(loop_.shape);
    for (const int term : terms) {
      // Nothing else reads it, and a reduction reads nothing past the tile's end.
      const Step& source = nodes_[term].step;
      if (tiling_.isLight && source.kind == Kind::load && uses_[number] == 1 && !source.isFlat)
        program_.accesses[source.access].extent = INT64_MAX;
    }
    Step step{.dtype = dtype,
              .bits = bitsOf(identity(combine, dtype), dtype),
              .reducer = primitives_.reducer(combine, dtype)};
    if (!tiling_.descends.empty()) {
      planDescent(combine);
      terms = {};
    } else if (nodes_[terms[0]].step.isFlat) {
      terms = {copied(terms[0], dtype, tileAxes_)};
    }
    if (tiling_.accumulates) {
      step.kind = Kind::accumulate;
      terms = {add(step, terms, all)};
      roots_[nodes_[terms[0]].phase].push_back(terms[0]);
    }
    step.kind = Kind::collapse;
    step.isCompact = tiling_.compacts;
    const int total = add(step, terms, all & ~axesOf(loop_.reduced));
    if (tiling_.accumulates) ++nodes_[total].phase;
    return total;
  }

  int valueToStore(size_t output) {
    const auto& [dtype, strides, alignment] = loop_.outputs[output];
    const AxisSet axes = axesOf(strides);
    const int value = converted(lowered_[loop_.body.results[output]], dtype);
    // A loaded value may be the input's own memory, which an earlier store could overwrite.
    const Step& step = nodes_[value].step;
    const bool isExposed = step.kind == Kind::load && (loop_.outputs.size() > 1 || step.isFlat);
    // A store reads nothing past the tile's end.
    if (loop_.body.code.size() == 1 && step.kind == Kind::load && !isExposed && nodes_[value].axes == axes)
      program_.accesses[step.access].extent = INT64_MAX;
    return isExposed || nodes_[value].axes != axes ? copied(value, dtype, axes) : value;
  }

  void addStore(size_t output, int value) {
    const auto& [dtype, strides, alignment] = loop_.outputs[output];
    const int access = addAccess(static_cast<int64_t>(output), strides, dtype, primitives_.scatter(dtype));
    program_.accesses[access].isOutput = true;
    if (nodes_[value].step.isCompact)
      program_.accesses[access].runs = {{0}, tiling_.extents[-2], strides[-2]};
    const int store = add({.kind = Kind::store, .dtype = dtype, .access = access}, {value});
    roots_[(axesOf(strides) & sweptAxes_) != 0 ? nodes_[store].phase : roots_.size() - 1].push_back(store);
  }

  int64_t newRegister(DType dtype) {
    const int64_t bytes = roundUp(byteSize(dtype, roundUp(tiling_.length, blockLength)), cacheLine);
    return std::exchange(program_.registerBytes, program_.registerBytes + bytes);
  }

  /// Values that change within a sweep are computed again in each phase that needs them; the rest are kept.
  void schedule(size_t number) {
    TileProgram::Phase& phase = program_.phases[number];
    std::vector<bool> needed(nodes_.size());
    for (const int root : roots_[number]) needed[root] = true;
    for (size_t i = nodes_.size(); i-- > 0;) {
      const Step& step = nodes_[i].step;
      needed[i] = needed[i] && !nodes_[i].isPlaced;
      for (int a = 0; needed[i] && a < step.arity; ++a) needed[step.arguments[a]] = true;
    }
    for (Node& node : nodes_) {
      Step& step = node.step;
      if (!needed[step.value]) continue;
      const bool swept = (node.axes & sweptAxes_) != 0;
      node.isPlaced = !swept || step.kind == Kind::accumulate;
      if (node.isPlaced && step.kind != Kind::store) step.home = newRegister(step.dtype);
      if (step.kind == Kind::accumulate) {
        phase.before.push_back({Kind::constant, step.dtype, step.value, step.home, tiling_.condenses});
        phase.before.back().bits = step.bits;
      }
      const bool uniform = node.axes == 0 && !loop_.reduces() && step.kind != Kind::store;
      (swept ? phase.eachTile : unswept(phase, uniform || step.kind == Kind::constant)).push_back(step);
    }
  }

  int leadOf(const TileProgram::Access& access) const {
    const int64_t axis = tiling_.sweptAxes[-1];
    const int64_t pitch = access.strides[axis] * tiling_.extents[axis];
    constexpr int64_t fewestAhead = 512;
    const int64_t lead = pitch * divideUp(fewestAhead, tiling_.length);
    return pitch > tiling_.length && lead <= INT_MAX ? static_cast<int>(lead) : 0;
  }

  std::vector<Step>& unswept(TileProgram::Phase& phase, bool uniform) {
    return uniform ? program_.once : phase.before;
  }

  void storeDirectly(std::vector<Step>& steps) {
    for (const Step& store : steps) {
      if (store.kind != Kind::store || !program_.accesses[store.access].runs.isContiguous()) continue;
      const auto maker = std::ranges::find(steps, store.arguments[0], &Step::value);
      if (maker == steps.end() || maker->kind != Kind::compute || maker->isFlat || maker->access >= 0)
        continue;
      maker->access = store.access;
      if (maker + 2 == steps.end() && &store == &steps.back())
        maker->argumentBytes = byteSize(typeOf(maker->arguments[0]), 1);
      for (auto later = maker + 1; later != steps.end(); ++later) {
        for (int a = 0; a < later->arity; ++a) {
          const Step& source = nodes_[later->arguments[a]].step;
          if (source.kind == Kind::load)
            program_.accesses[store.access].hazards.push_back(program_.accesses[source.access].number);
        }
      }
    }
  }

  /// A register is used again once its value has been read for the last time. A relay reads a flat one
  /// all along.
  void shareRegisters(std::vector<Step>& steps) {
    std::vector<const Step*> lastReader(nodes_.size());
    for (const Step& step : steps) {
      for (int a = 0; a < step.arity; ++a) lastReader[step.arguments[a]] = &step;
    }
    std::vector<const Step*> holders;
    for (Step& step : steps) {
      if (step.kind == Kind::store || step.kind == Kind::accumulate) continue;
      const auto free = std::ranges::find_if(holders, [&](const Step* holder) {
        return !holder->isFlat && lastReader[holder->value] < &step &&
               byteSize(holder->dtype, 1) == byteSize(step.dtype, 1);
      });
      step.home = free == holders.end() ? newRegister(step.dtype) : (*free)->home;
      (free == holders.end() ? holders.emplace_back() : *free) = &step;
    }
  }

  const Primitives& primitives_ = tilePrimitives();
  const Loop& loop_;
  TileProgram& program_;
  const Tiling& tiling_;
  AxisSet tileAxes_ = 0;
  AxisSet sweptAxes_ = 0;
  /// For each instruction of the body: how often it is read, and its node.
  std::vector<int> uses_;
  std::vector<int> lowered_;
  std::vector<Node> nodes_;
  /// For each phase: its accumulations and stores.
  std::vector<std::vector<int>> roots_;
};

}  // namespace

TileProgram::TileProgram(const Loop& loop) : tiling(loop) { Compiler(loop, *this).compile(); }

}  // namespace trestle::cpu
