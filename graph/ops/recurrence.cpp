#include "graph/ops/recurrence.h"

#include <map>

#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

std::string stackKey(size_t number) { return "stack" + std::to_string(number); }

Recurrence recurrenceOf(const Tensors& inputs, const Attrs& attrs) {
  const size_t stages = attrs.integer("stages");
  const size_t sequences = stages + attrs.integer("states");
  Recurrence loop{part(inputs, 0, stages), part(inputs, stages, sequences), part(inputs, sequences),      {},
                  attrs.integer("units"),  attrs.integer("steps"),          attrs.integer("reverse") != 0};
  while (attrs.has(stackKey(loop.stacks.size()))) {
    const Dims& stack = attrs.dims(stackKey(loop.stacks.size()));
    loop.stacks.push_back({static_cast<DType>(stack[0]), stack[1]});
  }
  return loop;
}

Tensors inputsOf(const Recurrence& loop) {
  return joined(joined(loop.matrices, loop.states), loop.sequences);
}

std::vector<TensorType> outputTypes(const Recurrence& loop) {
  std::vector<TensorType> types = typesOf(loop.states);
  for (const auto& [dtype, width] : loop.stacks)
    types.push_back({dtype, {loop.steps, loop.states[0].size(0), width}});
  return types;
}

/// Values for the blocks of each operand, from those of all.
template <class T>
std::vector<std::vector<T>> byOperand(const std::vector<T>& values, const std::vector<TensorType>& types,
                                      int64_t units) {
  std::vector<std::vector<T>> groups(types.size());
  auto value = values.begin();
  for (const Block& block : blocksOf(types, units)) groups[block.operand].push_back(*value++);
  return groups;
}

Scalars readAll(ExprBuilder& builder, const Recurrence& loop) {
  const std::vector<TensorType> types = typesOf(inputsOf(loop));
  Scalars values;
  for (const Block& block : blocksOf(types, loop.units))
    values.push_back(builder.input(static_cast<int>(values.size()), types[block.operand].dtype));
  return values;
}

/// Makes the node, without the sequences that the body does not read.
Tensors nodeOf(Recurrence loop, ExprBuilder::Result body) {
  const std::vector<Block> blocks = blocksOf(typesOf(inputsOf(loop)), loop.units);
  std::vector<bool> kept(loop.matrices.size() + loop.states.size(), true);
  const size_t firstSequence = kept.size();
  kept.resize(firstSequence + loop.sequences.size());
  for (const int number : body.inputs) kept[blocks[number].operand] = true;
  for (size_t i = loop.sequences.size(); i-- > 0;) {
    if (!kept[firstSequence + i]) loop.sequences.erase(loop.sequences.begin() + static_cast<ptrdiff_t>(i));
  }
  std::vector<int> numbers;
  body.expr.inputs = 0;
  for (const Block& block : blocks) numbers.push_back(kept[block.operand] ? body.expr.inputs++ : -1);
  for (Instr& instr : body.expr.code) {
    if (instr.prim == Prim::input) instr.immediate.integer = numbers[body.inputs[instr.immediate.integer]];
  }

  Attrs attrs{{"body", std::make_shared<const Expr>(std::move(body.expr))},
              {"units", loop.units},
              {"steps", loop.steps},
              {"states", std::ssize(loop.states)},
              {"stages", std::ssize(loop.matrices)},
              {"reverse", static_cast<int64_t>(loop.reverse)}};
  for (size_t i = 0; i < loop.stacks.size(); ++i)
    attrs = attrs.with(stackKey(i), Dims{static_cast<int64_t>(loop.stacks[i].dtype), loop.stacks[i].width});
  return makeNode(loop.matrices.size() == 1 ? recurrenceOp : stagedRecurrenceOp, inputsOf(loop), attrs,
                  outputTypes(loop));
}

/// The instructions whose values the body's derivative reads, but for constants and inputs at hand.
std::vector<int> valuesToSave(const Expr& body, const std::function<bool(int64_t input)>& isAtHand) {
  ExprBuilder builder;
  const auto count = static_cast<int>(body.code.size());
  Scalars values;
  for (const Instr& instr : body.code)
    values.push_back(builder.input(static_cast<int>(values.size()), instr.type));
  std::vector<std::optional<Scalar>> upstream;
  for (const int result : body.results)
    upstream.emplace_back(builder.input(count + static_cast<int>(upstream.size()), body.code[result].type));
  Scalars slopes;
  for (const auto& slope : derivatives(body, values, upstream)) slopes.push_back(slope.value_or(0));
  std::vector<int> read = builder.finish(slopes).inputs;
  std::erase_if(read, [&](int number) {
    if (number >= count) return true;
    const Instr& instr = body.code[number];
    return instr.prim == Prim::constant || (instr.prim == Prim::input && isAtHand(instr.immediate.integer));
  });
  return read;
}

/// How many inputs of the body come before those from sequences.
int64_t carriedBlocks(const Recurrence& loop) {
  return std::ssize(blocksOf(typesOf(joined(loop.matrices, loop.states)), loop.units));
}

Tensors define(const Tensors& inputs, const Attrs& attrs) {
  const Recurrence loop = recurrenceOf(inputs, attrs);
  const Expr& body = attrs.expr("body");
  const std::vector<TensorType> types = outputTypes(loop);
  Tensors moving = loop.sequences;
  std::erase_if(moving, [](const Tensor& x) { return x.size(0) == 1; });

  const auto results = byOperand(body.results, types, loop.units);
  const int64_t rows = loop.states[0].size(0);

  const auto step = [&](const Tensors& states, const Tensors& slices) -> Iterated {
    // Zeros stand for the products still to come, which nothing reads before their stage.
    Tensors operands;
    for (const Tensor& matrix : loop.matrices)
      operands.push_back(full({matrix.dtype(), {rows, matrix.size(1)}}, 0));
    operands = joined(operands, states);
    auto next = slices.begin();
    for (const Tensor& x : loop.sequences)
      operands.push_back(x.size(0) == 1 ? reshape(x, x.shape().slice(1, 3)) : *next++);
    const auto output = [&](size_t number) {
      Tensors blocks;
      for (const auto& [operand, column] : blocksOf(typesOf(operands), loop.units)) {
        const Tensor& x = operands[operand];
        blocks.push_back(slice(x, 1, column, std::min(column + loop.units, x.size(1))));
      }
      Tensors parts;
      for (const int result : results[number]) {
        parts.push_back(mapAll({types[number].dtype, {rows, loop.units}}, blocks, [&](const Scalars& values) {
          return ExprBuilder::current().splice(body, values)[result];
        }));
      }
      return concat(parts, 1);
    };
    for (size_t stage = 0; stage < loop.matrices.size(); ++stage)
      operands[stage] = matmul(stage == 0 ? states[0] : output(stage), loop.matrices[stage]);
    Tensors outputs;
    while (outputs.size() < types.size()) outputs.push_back(output(outputs.size()));
    return {part(outputs, 0, states.size()), part(outputs, states.size())};
  };
  return iterateAsWritten(loop.states, moving, loop.steps, step, loop.reverse);
}

Tensors dropStacks(const Tensors& inputs, const Attrs& attrs, const std::vector<bool>& used) {
  const Recurrence whole = recurrenceOf(inputs, attrs);
  const Expr& body = attrs.expr("body");
  const auto results = byOperand(body.results, outputTypes(whole), whole.units);
  Recurrence loop = whole;
  loop.stacks.clear();
  ExprBuilder builder;
  const Scalars values = builder.splice(body, readAll(builder, loop));
  Scalars kept;
  std::vector<size_t> places;
  for (size_t i = 0; i < used.size(); ++i) {
    if (i >= loop.states.size() && !used[i]) continue;
    if (i >= loop.states.size()) loop.stacks.push_back(whole.stacks[i - loop.states.size()]);
    for (const int result : results[i]) kept.push_back(values[result]);
    places.push_back(i);
  }
  Tensors outputs(used.size());
  for (const Tensor& output : nodeOf(loop, builder.finish(kept))) outputs[places[output.index()]] = output;
  return outputs;
}

Tensor stackRows(const Tensor& x) { return reshape(x, {x.size(0) * x.size(1), x.size(2)}); }

/// The loop back multiplies the gradient of a step's product by the transposed matrix, and carries the rest
/// of each state's gradient. That of a matrix is one tall product afterwards.
class Reversal {
 public:
  explicit Reversal(const Backward& backward)
      : given_(backward),
        loop_(recurrenceOf(backward.inputs, backward.attrs)),
        body_(backward.attrs.expr("body")),
        stages_(loop_.matrices.size()),
        states_(loop_.states.size()),
        results_(byOperand(body_.results, outputTypes(loop_), loop_.units)) {}

  Tensors gradients() {
    if (!findSaved()) return {};
    const Recurrence back = reversed();
    const Tensors found = back.apply(
        [&](const Scalars& all) { return stepBack(byOperand(all, typesOf(inputsOf(back)), loop_.units)); });
    // Recurrence::apply made the last stacks those of the products' left operands.
    Tensors terms;
    for (const Tensor& left : part(given_.outputs, given_.outputs.size() - stages_)) {
      terms.push_back(
          matmul(transpose(stackRows(left)), stackRows(found[stages_ + states_ + mirrored(terms.size())])));
    }
    for (size_t i = 0; i < states_; ++i) {
      const Tensor& carried = found[stages_ + i];
      terms.push_back(
          cast(i == 0 ? carried + matmul(found[0], back.matrices[0]) : carried, loop_.states[i].dtype()));
    }
    terms.resize(given_.inputs.size());
    for (size_t k = 0; k < wanted_.size(); ++k)
      terms[wanted_[k]] = sumTo(found[(2 * stages_) + states_ + k], given_.inputs[wanted_[k]].type());
    return terms;
  }

 private:
  /// A stage's place in the other direction. A step back starts with the first product of the step after it,
  /// and then takes its own from the last.
  size_t mirrored(size_t stage) const { return (stages_ - stage) % stages_; }

  /// Whether some stack holds each value that the derivative reads.
  bool findSaved() {
    const std::vector<int> needed =
        valuesToSave(body_, [&](int64_t input) { return input >= carriedBlocks(loop_); });
    for (size_t output = states_; output < results_.size(); ++output) {
      const std::vector<int>& blocks = results_[output];
      if (blocks.size() == 1 && std::ranges::count(needed, blocks[0]) > 0)
        savedIn_[blocks[0]] = output - states_;
    }
    return savedIn_.size() == needed.size();
  }

  /// Its states are the gradients of each product and state. Its sequences are those of the loop, the
  /// loop's stacks, and the gradients of those that have one.
  Recurrence reversed() {
    const DType dtype = loop_.matrices[0].dtype();
    Recurrence back{.sequences = joined(loop_.sequences, part(given_.outputs, states_)),
                    .units = loop_.units,
                    .steps = loop_.steps,
                    .reverse = !loop_.reverse};
    for (size_t stage = 0; stage < stages_; ++stage) {
      const Tensor& matrix = loop_.matrices[mirrored(stage)];
      back.matrices.push_back(transpose(matrix));
      back.states.push_back(full({dtype, {loop_.states[0].size(0), matrix.size(1)}}, 0));
      back.stacks.push_back({dtype, matrix.size(1)});
    }
    for (size_t i = 0; i < given_.outputs.size(); ++i) {
      const Tensor& upstream = given_.upstream[i];
      const TensorType type{computeType(given_.outputs[i].dtype()), given_.outputs[i].shape()};
      if (i < states_) back.states.push_back(upstream ? cast(upstream, type.dtype) : full(type, 0));
      if (i >= states_ && upstream) back.sequences.push_back(upstream);
    }
    for (size_t i = stages_ + states_; i < given_.inputs.size(); ++i) {
      if (!given_.wanted[i]) continue;
      const Tensor& x = given_.inputs[i];
      wanted_.push_back(i);
      back.stacks.push_back({x.size(0) == loop_.steps ? x.dtype() : dtype, std::max(x.size(2), loop_.units)});
    }
    return back;
  }

  /// Takes the blocks of each operand of the reversed loop.
  Scalars stepBack(const std::vector<Scalars>& blocks) const {
    const size_t carried = 2 * stages_;
    const size_t stacks = carried + states_ + loop_.sequences.size();
    // What the derivative reads of the product and the states, and of all that follows from them, was saved.
    Scalars arguments(carriedBlocks(loop_), blocks[0][0]);
    for (const Scalars& sequence : part(blocks, carried + states_, stacks))
      arguments = joined(arguments, sequence);
    Scalars values = ExprBuilder::current().splice(body_, arguments);
    for (const auto& [number, stack] : savedIn_) values[number] = blocks[stacks + stack][0];

    std::vector<std::optional<Scalar>> upstream;
    for (size_t i = 0, flowing = stacks + loop_.stacks.size(); i < results_.size(); ++i) {
      if (i < states_ || given_.upstream[i]) {
        const Scalars& own = blocks[i < states_ ? carried + i : flowing++];
        for (size_t k = 0; k < own.size(); ++k)
          upstream.emplace_back(i < stages_ ? own[k] + blocks[mirrored(i)][k] : own[k]);
      } else {
        upstream.resize(upstream.size() + results_[i].size());
      }
    }
    Scalars slopes;
    for (const auto& slope : derivatives(body_, values, upstream)) slopes.push_back(slope.value_or(0));
    const auto ofInput = byOperand(slopes, typesOf(given_.inputs), loop_.units);
    Scalars products;
    for (size_t stage = 0; stage < stages_; ++stage) products = joined(products, ofInput[mirrored(stage)]);
    Scalars next = joined(joined(products, part(slopes, products.size(), carriedBlocks(loop_))), products);
    for (const size_t i : wanted_) next = joined(next, ofInput[i]);
    return next;
  }

  const Backward& given_;
  Recurrence loop_;
  const Expr& body_;
  size_t stages_;
  size_t states_;
  /// For each output, the instruction of each of its blocks.
  std::vector<std::vector<int>> results_;
  /// By instruction, the stack that has its values.
  std::map<int, size_t> savedIn_;
  /// The inputs that are sequences and need a gradient.
  std::vector<size_t> wanted_;
};

Tensors gradientOf(const Backward& backward) { return Reversal(backward).gradients(); }

}  // namespace

const Op recurrenceOp{
    .name = "recurrence", .definition = define, .gradient = gradientOf, .prune = dropStacks};
const Op stagedRecurrenceOp{
    .name = "staged_recurrence", .definition = define, .gradient = gradientOf, .prune = dropStacks};

// The node also stacks all that its gradient reads. The planner drops those stacks if nothing does.
Tensors Recurrence::apply(const std::function<Scalars(const Scalars&)>& body) const {
  ExprBuilder builder;
  const Scalars inputs = readAll(builder, *this);
  const Scalars met = byOperand(inputs, typesOf(inputsOf(*this)), units)[matrices.size()];
  ExprBuilder::Result made = builder.finish(joined(body(inputs), met));
  const std::vector<int> results = made.expr.results;
  const auto groups = byOperand(results, outputTypes(*this), units);

  // Equal stacks are stored once: the gradients of an LSTM's product and of its input, for example.
  Recurrence loop = *this;
  loop.stacks.clear();
  made.expr.results.clear();
  std::map<std::pair<DType, std::vector<int>>, size_t> known;
  const auto stack = [&](DType dtype, const std::vector<int>& blocks) {
    const auto [entry, isNew] = known.try_emplace({dtype, blocks}, states.size() + loop.stacks.size());
    if (isNew) {
      loop.stacks.push_back({dtype, std::ssize(blocks) * units});
      made.expr.results = joined(made.expr.results, blocks);
    }
    return entry->second;
  };
  const int64_t carried = carriedBlocks(*this);
  std::vector<size_t> places;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i < states.size()) made.expr.results = joined(made.expr.results, groups[i]);
    places.push_back(i < states.size() ? i : stack(stacks[i - states.size()].dtype, groups[i]));
  }
  for (const int number :
       valuesToSave(made.expr, [&](int64_t input) { return made.inputs[input] >= carried; }))
    stack(matrices[0].dtype(), {number});
  for (size_t stage = 0; stage < matrices.size(); ++stage) {
    known.clear();
    stack(matrices[0].dtype(), stage == 0 ? part(results, results.size() - met.size()) : groups[stage]);
  }

  const Tensor first = nodeOf(loop, std::move(made))[0];
  Tensors outputs;
  for (const size_t place : places) outputs.push_back(first.sibling(static_cast<int>(place)));
  return outputs;
}

}  // namespace trestle
