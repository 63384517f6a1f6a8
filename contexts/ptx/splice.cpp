// Fills the skeletons of kernels/loops.ptx with a snippet for each instruction of a loop's body.
#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "loop.h"

namespace trestle::ptx {
namespace {

const char* snippetFor(int64_t primitive) {
  static const std::map<int64_t, const char*> names{
      {TRESTLE_ADD, "add"},
      {TRESTLE_SUBTRACT, "subtract"},
      {TRESTLE_MULTIPLY, "multiply"},
      {TRESTLE_MAXIMUM, "maximum"},
      {TRESTLE_MINIMUM, "minimum"},
      {TRESTLE_LESS, "less"},
      {TRESTLE_LESS_EQUAL, "less_equal"},
      {TRESTLE_EQUAL, "equal"},
      {TRESTLE_SELECT, "select"},
      {TRESTLE_DIVIDE, "divide"},
      {TRESTLE_POW, "pow"},
      {TRESTLE_NEGATE, "negate"},
      {TRESTLE_ABS, "abs"},
      {TRESTLE_RELU, "relu"},
      {TRESTLE_SQRT, "sqrt"},
      {TRESTLE_EXP, "exp"},
      {TRESTLE_EXPM1, "expm1"},
      {TRESTLE_LOG, "log"},
      {TRESTLE_LOG1P, "log1p"},
      {TRESTLE_TANH, "tanh"},
      {TRESTLE_SIGMOID, "sigmoid"},
      {TRESTLE_ERF, "erf"},
      {TRESTLE_SIN, "sin"},
      {TRESTLE_COS, "cos"},
      {TRESTLE_QUOTIENT, "quotient"},
      {TRESTLE_REMAINDER, "remainder"},
      {TRESTLE_BIT_AND, "bit_and"},
      {TRESTLE_BIT_OR, "bit_or"},
      {TRESTLE_BIT_XOR, "bit_xor"},
      {TRESTLE_SHIFT_LEFT, "shift_left"},
      {TRESTLE_SHIFT_RIGHT, "shift_right"},
  };
  return names.at(primitive);
}

std::string snippet(const char* name, int dtype, const Text& d, const Text& a, const Text& b = {},
                    const Text& c = {}) {
  return expand(name, holesFor(dtype) + Holes{{"d", d}, {"a", a}, {"b", b}, {"c", c}});
}

/// From one compute type to another.
std::string convert(int to, const std::string& d, int from, const std::string& a) {
  if (from == to) return snippet("move", to, d, a);
  if (from == TRESTLE_F32) return snippet("real_to_integer", to, d, a);
  return expand(to == TRESTLE_F32 ? "integer_to_real" : "integer_to_integer",
                holesFor(to) + Holes{{"d", d}, {"a", a}, {"from", holesFor(from).at("type")}});
}

/// Constants are written as their bits, so no locale and no rounding comes into it.
Text literal(int type, double real, int64_t integer) {
  if (type == TRESTLE_F32) return std::bit_cast<uint32_t>(static_cast<float>(real));
  return type == TRESTLE_U32 ? Text(static_cast<uint32_t>(integer)) : Text(static_cast<uint64_t>(integer));
}

Text identity(const TrestleInstruction& reduce) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const bool isUnsigned = reduce.type == TRESTLE_U32;
  if (reduce.integer == TRESTLE_MAXIMUM) return literal(reduce.type, -infinity, isUnsigned ? 0 : INT64_MIN);
  return reduce.integer == TRESTLE_MINIMUM ? literal(reduce.type, infinity, INT64_MAX) : Text(0);
}

std::string laneOf(const std::string& name, int64_t lane) { return name + "_" + std::to_string(lane); }

class Splicer {
 public:
  Splicer(const Loop& loop, int64_t parts)
      : loop_(loop),
        teams_(loop.teams()),
        holes_(teams_.holes(parts)),
        parts_(parts),
        values_(loop.code.size()) {
    for (const int32_t result : loop.results) study(result);
  }

  Step step() {
    const bool reduces = std::ranges::count(loop_.reduced, 1) > 0;
    for (int stage = 0; reduces && stage <= lastStage_; ++stage) addPass(stage);
    const std::string stores = storeOutputs([&](size_t i) { return !isPerElement(i); });
    const char* skeleton = reduces ? "reduction" : "map";
    const char* direction = teams_.alongRows ? "row_reduction" : "column_reduction";
    return {reduces ? direction : "map",
            registers_ + expand(skeleton, holes_ + Holes{{"work", perRow_}, {"stores", stores}}),
            teams_.blocks(), parts_};
  }

 private:
  struct Value {
    /// Of its registers; empty if no output needs it.
    std::string name;
    bool perElement = false;
    /// Whether its lanes differ. If not, only the first is computed.
    bool varies = false;
    /// The pass from which it can be computed.
    int stage = 0;
    bool ready = false;
  };

  bool isPerElement(size_t output) const { return loop_.isPerElement(loop_.outputs[output].strides); }
  int64_t lanesOf(int32_t i) const { return values_[i].varies ? teams_.lanes : 1; }
  std::string at(int32_t i, int64_t lane) const {
    return laneOf(values_[i].name, values_[i].varies ? lane : 0);
  }

  std::string declare(const std::string& name, int dtype) {
    registers_ += expand("declare", holesFor(dtype) + Holes{{"v", name}});
    return name;
  }

  const Value& study(int32_t i) {
    Value& value = values_[i];
    if (!value.name.empty()) return value;
    const TrestleInstruction& instruction = loop_.code[i];
    value.name = declare("%v" + std::to_string(i), instruction.type);
    for (const int32_t argument : std::span(instruction.args, instruction.arity)) {
      const Value& source = study(argument);
      value.perElement = value.perElement || source.perElement;
      value.varies = value.varies || source.varies;
      value.stage = std::max(value.stage, source.stage);
    }
    if (instruction.primitive == TRESTLE_INPUT || instruction.primitive == TRESTLE_POSITION) {
      const Dims& strides = instruction.primitive == TRESTLE_INPUT ? loop_.inputs[instruction.integer].strides
                                                                   : loop_.positions[instruction.integer];
      value.perElement = loop_.isPerElement(strides);
      value.varies = strides[0] != 0;
    } else if (instruction.primitive == TRESTLE_REDUCE) {
      value.perElement = false;
      value.varies = !teams_.alongRows;
      lastStage_ = std::max(lastStage_, ++value.stage);
      reductions_.push_back(i);
    }
    return value;
  }

  /// Writes the code for a value and what it needs: inside the current pass if it is per element, else
  /// before.
  void compute(int32_t i) {
    Value& value = values_[i];
    if (std::exchange(value.ready, true)) return;
    const TrestleInstruction& instruction = loop_.code[i];
    for (const int32_t argument : std::span(instruction.args, instruction.arity)) compute(argument);
    std::string& code = value.perElement ? perElement_ : perRow_;
    if (instruction.primitive == TRESTLE_INPUT) {
      code += loop_.inputs[instruction.integer].load(value.name, teams_.lanes);
    } else {
      for (int64_t lane = 0; lane < lanesOf(i); ++lane) code += computeLane(instruction, at(i, lane), lane);
    }
  }

  std::string computeLane(const TrestleInstruction& instruction, const std::string& d, int64_t lane) const {
    const auto& [primitive, type, arity, args, real, integer] = instruction;
    switch (primitive) {
      case TRESTLE_CONSTANT: return snippet("move", type, d, literal(type, real, integer));
      case TRESTLE_POSITION: {
        const Dims& weights = loop_.positions[integer];
        return snippet("move", type, d, lane * weights[0]) + addCoordinates(d, weights);
      }
      case TRESTLE_CAST: {
        std::string code = convert(type, d, loop_.code[args[0]].type, at(args[0], lane));
        if (integer == type) return code;
        return code +
               snippet(type == TRESTLE_F32 ? "round_real" : "round_integer", static_cast<int>(integer), d, d);
      }
      default:
        return snippet(snippetFor(primitive), type, d, at(args[0], lane), at(args[1], lane),
                       at(args[2], lane));
    }
  }

  /// Returns only the stores. They follow all loads, since an output may be an input too.
  template <class Predicate>
  std::string storeOutputs(const Predicate& isDue) {
    std::string code;
    for (size_t i = 0; i < loop_.outputs.size(); ++i) {
      if (!isDue(i)) continue;
      const Operand& output = loop_.outputs[i];
      const int32_t result = loop_.results[i];
      const std::string name = declare("%out" + std::to_string(i), output.dtype);
      compute(result);
      for (int64_t lane = 0; lane < teams_.lanes; ++lane)
        code +=
            convert(computeType(output.dtype), laneOf(name, lane), loop_.code[result].type, at(result, lane));
      code += output.store(name, teams_.lanes);
    }
    return code;
  }

  /// Goes over the row once, to feed the reductions and store the outputs whose values are of this stage.
  void addPass(int stage) {
    for (Value& value : values_) value.ready = value.ready && !value.perElement;
    perElement_.clear();
    std::string totals;
    for (const int32_t i : reductions_) {
      if (values_[i].stage != stage + 1) continue;
      const TrestleInstruction& reduce = loop_.code[i];
      const char* combine = snippetFor(reduce.integer);
      compute(reduce.args[0]);
      for (int64_t lane = 0; lane < teams_.lanes; ++lane) {
        const std::string total = laneOf(values_[i].name, lane);
        perRow_ += snippet("move", reduce.type, total, identity(reduce));
        perElement_ += snippet(combine, reduce.type, total, total, at(reduce.args[0], lane));
        if (lane >= lanesOf(i)) totals += snippet(combine, reduce.type, at(i, 0), at(i, 0), total);
      }
      for (int64_t lane = 0; lane < lanesOf(i); ++lane)
        totals += teams_.combine(at(i, lane), combine, reduce.type);
      values_[i].ready = true;
    }
    const std::string stores =
        storeOutputs([&](size_t i) { return isPerElement(i) && values_[loop_.results[i]].stage == stage; });
    if (!perElement_.empty() || !stores.empty())
      perRow_ += expand("pass", holes_ + Holes{{"each", perElement_ + stores}}) + totals;
  }

  const Loop& loop_;
  const Teams teams_;
  const Holes holes_;
  const int64_t parts_;
  /// For each instruction.
  std::vector<Value> values_;
  std::vector<int32_t> reductions_;
  int lastStage_ = 0;
  std::string registers_;
  std::string perRow_;
  std::string perElement_;
};

}  // namespace

Step Loop::step(int64_t parts) const { return Splicer(*this, parts).step(); }

}  // namespace trestle::ptx
