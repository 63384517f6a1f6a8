#include "contexts/codegen/values.h"

#include "graph/error.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle::codegen {
namespace {

std::string vectorType(DType dtype, int64_t width) { return fmt::format("{}x{}", toString(dtype), width); }

/// The other argument of an instruction that is `prim` of it and this constant, or -1.
int limitedBy(const Expr& body, int instruction, Prim prim, double limit) {
  if (instruction < 0 || body.code[instruction].prim != prim) return -1;
  const Instr& bound = body.code[body.code[instruction].args[1]];
  return bound.prim == Prim::constant && bound.immediate.real == limit ? body.code[instruction].args[0] : -1;
}

/// CUDA converts two numbers with one instruction.
std::string storeAsWords(const std::string& place, const std::vector<std::string>& numbers, DType dtype) {
  const int64_t perWord = 4 / byteSize(dtype, 1);
  std::vector<std::string> words;
  for (auto first = numbers.begin(); first != numbers.end(); first += perWord)
    words.push_back(fmt::format("word_{}({})", toString(dtype), join({first, first + perWord})));
  const std::string type = vectorType(DType::u32, std::ssize(words));
  return fmt::format("{} = {}{{{{{}}}}}", "ELEMENTS(" + type + place.substr(place.find(',')), type,
                     join(words));
}

}  // namespace

std::vector<Dims> Values::deltas(bool whole) const {
  Dims box = tile_;
  for (int axis = 0; !whole && axis < box.size(); ++axis)
    box[axis] = nest_.reduced[axis] == 1 ? 1 : box[axis];
  std::vector<Dims> all;
  Dims delta = Dims::filled(box.size(), 0);
  for (bool more = true; more; more = advance(delta, box)) all.push_back(delta);
  return all;
}

std::string Values::accumulator(int instruction, const Dims& delta) const {
  int64_t number = 0;
  for (int axis = 0; axis < delta.size(); ++axis) {
    if (nest_.reduced[axis] == 0) number = (number * tile_[axis]) + delta[axis];
  }
  return fmt::format("total{}_{}", instruction, number);
}

Values::Sum Values::sum(const Dims& weights, const Point& point) {
  std::string terms = "0";
  for (int axis = 0; axis < weights.size(); ++axis) {
    if (weights[axis] == 0 || point.corner[axis].empty()) continue;
    terms += fmt::format(" {} {} * {}", weights[axis] < 0 ? '-' : '+', point.corner[axis],
                         std::abs(weights[axis]));
  }
  return {code_.define("idx", terms), dot(point.delta, weights)};
}

Values::Vector Values::vectorOf(const Access& access) const {
  const int64_t bytes = byteSize(access.dtype, 1);
  for (int axis = tile_.size() - 1; axis >= 0; --axis) {
    if (access.strides[axis] != 1 || tile_[axis] == 1) continue;
    // The width is the lowest bit that is set in anything that it must divide.
    int64_t bits = tile_[axis] | 8 | (16 / bytes) | (access.alignment / bytes);
    for (int other = 0; other < tile_.size(); ++other) bits |= other == axis ? 0 : access.strides[other];
    for (const Lookup& lookup : access.lookups) bits |= lookup.weights[axis] != 0 ? 1 : lookup.stride;
    return {axis, bits & -bits};
  }
  return {};
}

std::string Values::locate(const Access& access, const std::string& pointer, const Point& point,
                           std::vector<std::string>& conditions) {
  Sum offset = sum(access.strides, point);
  for (const Lookup& lookup : access.lookups) {
    if (lookup.input >= 0) {
      const std::string place = load(lookup.input, point);
      conditions.push_back(fmt::format("(u64){} < {}", place, lookup.size));
      offset.variable += fmt::format(" + (idx){} * {}", place, lookup.stride);
      continue;
    }
    Sum place = sum(lookup.weights, point);
    place.constant += lookup.offset;
    // Unsigned, so a place before the start wraps round to one past the end.
    const std::string whole = fmt::format("({} + (idx){})", place.variable, place.constant);
    int64_t lowest = lookup.offset;
    int64_t highest = lookup.offset;
    for (int axis = 0; axis < tile_.size(); ++axis)
      (lookup.weights[axis] < 0 ? lowest : highest) += lookup.weights[axis] * (nest_.shape[axis] - 1);
    if (lowest < 0 || highest >= lookup.size * lookup.divisor)
      conditions.push_back(fmt::format("{} < {}", whole, lookup.size * lookup.divisor));
    if (lookup.divisor == 1) {
      offset.variable += fmt::format(" + {} * {}", place.variable, lookup.stride);
      offset.constant += place.constant * lookup.stride;
    } else {
      if (lookup.exact) conditions.push_back(fmt::format("{} % {} == 0", whole, lookup.divisor));
      offset.variable += fmt::format(" + {} / {} * {}", whole, lookup.divisor, lookup.stride);
    }
  }
  return fmt::format("ELEMENTS({}, {} + {} + {})", vectorType(access.dtype, vectorOf(access).width), pointer,
                     code_.define("sidx", offset.variable), offset.constant);
}

std::string Values::load(int input, const Point& point) {
  const Access& access = nest_.inputs[input];
  if (std::ranges::count(held, input) > 0) {
    return code_.define(
        toString(computeType(access.dtype)),
        widened(fmt::format("held{}[{}][{}]", input, point.delta[0], point.delta[1]), access.dtype));
  }
  const auto [axis, width] = vectorOf(access);
  const int64_t element = point.delta[axis] % width;
  std::vector<std::string> conditions;
  const std::string place =
      locate(access, fmt::format("in{}", input),
             {point.corner, point.delta.with(axis, point.delta[axis] - element)}, conditions);
  const std::string vector = code_.define(vectorType(access.dtype, width), place, join(conditions, " && "));
  return code_.define(toString(computeType(access.dtype)),
                      widened(fmt::format("{}.e[{}]", vector, element), access.dtype));
}

std::string Values::at(int instruction, const Point& point) {
  std::vector<std::string> known(instruction + 1);
  return evaluate(instruction, point, known);
}

std::string Values::evaluate(int instruction, const Point& point, std::vector<std::string>& known) {
  std::string& name = known[instruction];
  if (!name.empty()) return name;
  const Instr& instr = nest_.body.code[instruction];
  const int64_t integer = instr.immediate.integer;
  if (instr.prim == Prim::reduce) return accumulator(instruction, point.delta);
  if (instr.prim == Prim::input) return name = load(static_cast<int>(integer), point);

  std::array<std::string, 3> args;
  for (int a = 0; a < instr.arity(); ++a) args[a] = evaluate(instr.args[a], point, known);
  std::string value;
  if (instr.prim == Prim::position) {
    const Sum place = sum(nest_.body.positions[integer], point);
    const bool negative = std::ranges::min(nest_.body.positions[integer]) < 0;
    value = fmt::format("({})({} + (idx){})", negative ? "sidx" : "idx", place.variable, place.constant);
  } else {
    value = instructionText(nest_.body, instr, args);
  }
  return name = code_.define(toString(instr.type), value);
}

void Values::store(int output, const Corner& corner, const std::string& condition, int64_t row) {
  const Access& access = nest_.outputs[output];
  const Expr& body = nest_.body;
  // Storing rounds by itself, and for an 8-bit float it can clip too.
  int result = body.results[output];
  while (body.code[result].prim == Prim::cast &&
         static_cast<DType>(body.code[result].immediate.integer) == access.dtype)
    result = body.code[result].args[0];
  const double largest = largestOf(access.dtype);
  const int unclipped = isFp8(access.dtype) ? limitedBy(body, limitedBy(body, result, Prim::minimum, largest),
                                                        Prim::maximum, -largest)
                                            : -1;
  const auto [axis, width] = vectorOf(access);
  for (const Dims& delta : deltas(nest_.variesInRow(access))) {
    if (delta[axis] % width != 0 || (row >= 0 && delta[0] + (axis == 0 ? width - 1 : 0) != row)) continue;
    std::vector<std::string> none;
    const std::string place = locate(access, fmt::format("out{}", output), {corner, delta}, none);
    std::string guard = condition.empty() ? "" : "if (" + condition + ") ";
    const bool converts =
        unclipped >= 0 || (inPairs && isFloat(access.dtype) && byteSize(access.dtype, 1) == 2);
    if (converts && byteSize(access.dtype, width) >= 4 && access.replaces < 0) {
      std::vector<std::string> numbers;
      for (int64_t i = 0; i < width; ++i)
        numbers.push_back(
            at(unclipped >= 0 ? unclipped : result, {corner, delta.with(axis, delta[axis] + i)}));
      code_.line("{}{};", guard, storeAsWords(place, numbers, access.dtype));
      continue;
    }
    std::vector<std::string> elements;
    for (int64_t i = 0; i < width; ++i) {
      elements.push_back(narrowed(at(result, {corner, delta.with(axis, delta[axis] + i)}),
                                  body.code[result].type, access.dtype));
    }
    const std::string vector = code_.define(vectorType(access.dtype, width), "{{" + join(elements) + "}}");
    if (access.replaces >= 0) {
      const std::string old =
          locate(nest_.inputs[access.replaces], fmt::format("in{}", access.replaces), {corner, delta}, none);
      guard += fmt::format("if (!SAME({}, {})) ", vector, code_.define(vectorType(access.dtype, width), old));
    }
    code_.line("{}{} = {};", guard, place, vector);
  }
}

}  // namespace trestle::codegen
