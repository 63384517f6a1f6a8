#include "engine/planner/product_loops.h"

#include <set>

#include "engine/loop.h"
#include "engine/planner/loops.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle {
namespace {

bool isLoop(const Call& call) {
  return call.op == &mapOp || call.op == &reduceOp || call.op == &loopOp ||
         (call.op == &talliedLoopOp && call.attrs.dims("axes").empty());
}

/// Sees a task's domain as a matrix, given an operand that covers that matrix once and has it row-major.
struct Flattening {
  Flattening(const Dims& matrix, const Dims& domain, const Operand& anchor)
      : matrix(matrix), domain(domain), steps(broadcastStrides(anchor.shape, anchor.strides, domain)) {}

  /// From strides over the domain, those down and across, if there are any.
  std::optional<Dims> strides(const Dims& given) const {
    Dims found{0, 0};
    for (int axis = 0; axis < domain.size(); ++axis) {
      if (steps[axis] == matrix[1]) found[0] = given[axis];
      if (steps[axis] == 1) found[1] = given[axis];
    }
    for (int axis = 0; axis < domain.size(); ++axis) {
      const Dims step{steps[axis] / matrix[1], steps[axis] % matrix[1]};
      const bool straddles = step[1] != 0 && (step[0] != 0 || step[1] * domain[axis] > matrix[1]);
      if (straddles || given[axis] != dot(step, found)) return std::nullopt;
    }
    return found;
  }

  std::optional<Operand> operator()(Operand operand) const {
    const std::optional<Dims> own = strides(broadcastStrides(operand.shape, operand.strides, domain));
    if (!own) return std::nullopt;
    operand.shape = {(*own)[0] != 0 ? matrix[0] : 1, (*own)[1] != 0 ? matrix[1] : 1};
    operand.strides = *own;
    return operand;
  }

  Dims matrix;
  Dims domain;
  Dims steps;
};

/// Writes the task that does the work of a product and some loops.
class Joining {
 public:
  Joining(const Schedule& schedule, const Uses& uses, const std::vector<int>& members)
      : schedule_(schedule), uses_(uses), members_(members) {}

  std::optional<Task> run() {
    const Task& head = schedule_.tasks[members_[0]];
    const Operand& result = head.call.outputs[0];
    matrix_ = {result.shape.count() / result.shape[-1], result.shape[-1]};
    const size_t factors = head.call.op == &matmulOp ? 2 : 4;
    const Call product{head.call.op,
                       {},
                       {head.call.inputs.begin(), head.call.inputs.begin() + std::ptrdiff_t(factors)},
                       {result}};
    loop_.layers = head.layers;
    const Flattening flat(matrix_, result.shape, result);
    Scalars arguments{loads_.read(builder_, Operand::dense({result.dtype, matrix_}), head.outputs[0])};
    const Expr* epilogue = head.call.epilogue();
    if (!read(head, factors, flat, arguments)) return std::nullopt;
    if (!store(head, flat, epilogue != nullptr ? splice(*epilogue, flat, arguments) : arguments) ||
        !std::all_of(members_.begin() + 1, members_.end(), [&](int member) { return add(member); })) {
      return std::nullopt;
    }
    loads_.finish(builder_, results_, {matrix_, {}}, loop_);

    const auto number = std::ranges::find(loop_.inputs, head.outputs[0]) - loop_.inputs.begin();
    if (number == std::ssize(loop_.inputs)) return std::nullopt;
    Task joined{{&productLoopOp,
                 {{"product", int64_t{number}}},
                 product.inputs,
                 loop_.call.outputs,
                 {product, loop_.call}},
                head.context,
                {head.inputs.begin(), head.inputs.begin() + std::ptrdiff_t(factors)},
                loop_.outputs,
                loop_.layers};
    for (int i = 0; i < std::ssize(loop_.inputs); ++i) {
      if (i == number) continue;
      joined.call.inputs.push_back(loop_.call.inputs[i]);
      joined.inputs.push_back(loop_.inputs[i]);
    }
    return head.context->factory.claim(joined.call) ? std::optional(joined) : std::nullopt;
  }

  /// The buffers that hold such a matrix row-major, among those that it reads or writes.
  std::set<int> anchors;

 private:
  bool isRowMajor(const Operand& flat, Place place) const {
    return flat.shape == matrix_ && flat.strides == Dims{matrix_[1], 1} && place.offset == 0;
  }

  bool add(int member) {
    Task task = schedule_.tasks[member];
    Call& call = task.call;
    const Dims domain = domainOf(call);
    size_t anchor = 0;
    const auto covers = [&](Place place, const Operand& x) {
      return anchors.contains(place.buffer) && place.offset == 0 && x.shape.count() == matrix_.count() &&
             x.isDense();
    };
    while (anchor < task.inputs.size() && !covers(task.inputs[anchor], call.inputs[anchor])) ++anchor;
    if (anchor == task.inputs.size() || domain.count() != matrix_.count()) return false;
    const Flattening flat(matrix_, domain, call.inputs[anchor]);

    // The planner's copies take 8-bit floats as bytes.
    const auto source = computed_.find(task.inputs[0].buffer);
    if (call.op == &mapOp && call.attrs.expr("body").code.size() == 1 && source != computed_.end() &&
        call.inputs[0].dtype == DType::u8 && call.outputs[0].dtype == DType::u8) {
      call.inputs[0].dtype = call.outputs[0].dtype = source->second.first;
    }
    Scalars arguments;
    addLayers(loop_.layers, task.layers);
    if (!read(task, 0, flat, arguments) || Loop(call).passes() > 1) return false;
    if (call.op == &reduceOp)
      return store(task, flat,
                   {builder_.reduce(static_cast<Prim>(call.attrs.integer("combine")), arguments[0])});
    Scalars values = splice(call.attrs.expr("body"), flat, arguments);
    for (size_t i = 0; i < values.size(); ++i) {
      if (const std::optional<Prim> combine = tallyOf(call, i))
        values[i] = builder_.reduce(*combine, values[i]);
    }
    return store(task, flat, values);
  }

  bool read(const Task& task, size_t first, const Flattening& flat, Scalars& arguments) {
    for (size_t i = first; i < task.inputs.size(); ++i) {
      const std::optional<Operand> operand = flat(task.call.inputs[i]);
      const Place place = task.inputs[i];
      if (!operand) return false;
      if (const auto found = computed_.find(place.buffer); found != computed_.end()) {
        const auto& [dtype, value] = found->second;
        if (!anchors.contains(place.buffer) || !isRowMajor(*operand, place) || operand->dtype != dtype)
          return false;
        arguments.push_back(value);
        continue;
      }
      if (isRowMajor(*operand, place)) anchors.insert(place.buffer);
      arguments.push_back(loads_.read(builder_, *operand, place));
    }
    return true;
  }

  /// Nothing if a position does not step evenly through the matrix.
  Scalars splice(Expr body, const Flattening& flat, const Scalars& arguments) {
    for (Dims& weights : body.positions) {
      const auto own = flat.strides(broadcastStrides(Dims::filled(weights.size(), 0), weights, flat.domain));
      if (!own) return {};
      weights = *own;
    }
    const Scalars values = builder_.splice(body, arguments);
    Scalars results;
    for (const int result : body.results) results.push_back(values[result]);
    return results;
  }

  bool store(const Task& task, const Flattening& flat, const Scalars& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const std::optional<Operand> operand = flat(task.call.outputs[i]);
      const Place place = task.outputs[i];
      if (!operand) return false;
      const bool temporary = schedule_.buffers[place.buffer].isTemporary();
      if (temporary && uses_.writers[place.buffer].size() > 1) return false;
      // Rounded as if it had been stored.
      if (temporary) computed_.emplace(place.buffer, std::pair(operand->dtype, values[i].to(operand->dtype)));
      if (temporary && isRowMajor(*operand, place)) anchors.insert(place.buffer);
      const auto isMember = [&](int reader) { return std::ranges::count(members_, reader) > 0; };
      if (temporary && std::ranges::all_of(uses_.readers[place.buffer], isMember)) continue;
      results_.push_back(values[i]);
      loop_.call.outputs.push_back(*operand);
      loop_.outputs.push_back(place);
    }
    return !values.empty();
  }

  const Schedule& schedule_;
  const Uses& uses_;
  const std::vector<int>& members_;
  Dims matrix_;
  ExprBuilder builder_;
  Loads loads_;
  /// By buffer.
  std::map<int, std::pair<DType, Scalar>> computed_;
  Scalars results_;
  Task loop_;
};

/// A product and the loops that it has taken so far.
struct Group {
  Group(Schedule& schedule, const Uses& uses, int head)
      : schedule(schedule),
        uses(uses),
        members{head},
        place(head),
        task(schedule.tasks[head]),
        anchors{task.outputs[0].buffer} {}

  /// Takes one more loop, if it can.
  bool grow(bool updates) {
    std::set<int> candidates;
    for (const int buffer : anchors)
      candidates.insert(uses.readers[buffer].begin(), uses.readers[buffer].end());
    return std::ranges::any_of(candidates, [&](int other) {
      return other < std::ssize(schedule.tasks) && !has(other) && isLoop(schedule.tasks[other].call) &&
             schedule.tasks[other].context == task.context &&
             isUpdate(schedule, schedule.tasks[other]) == updates && take(other);
    });
  }

  bool take(int other) {
    const Task& loop = schedule.tasks[other];
    const bool stays = !isUpdate(schedule, loop) && canComeForward(other);
    if (!stays && !canWaitFor(other) && !canGoBackTo(other)) return false;
    std::vector<int> more = members;
    more.push_back(other);
    Joining joining(schedule, uses, more);
    std::optional<Task> joined = joining.run();
    if (!joined) return false;
    members = std::move(more);
    place = stays ? place : other;
    task = *std::move(joined);
    anchors = isUpdate(schedule, task) ? std::set<int>{} : joining.anchors;
    return true;
  }

  /// Results that are needed much later come forward only in exchange for an input that would have to wait.
  bool canComeForward(int other) const {
    bool frees = other - place <= nearTasks;
    for (const Place& input : schedule.tasks[other].inputs) {
      const auto intervenes = [&](int writer) { return writer > place && writer < other && !has(writer); };
      if (std::ranges::any_of(uses.writers[input.buffer], intervenes)) return false;
      const auto isFar = [&](int reader) { return reader != other && reader - place > nearTasks; };
      frees = frees ||
              (anchors.contains(input.buffer) && std::ranges::none_of(uses.readers[input.buffer], isFar));
    }
    return frees && other > place;
  }

  bool canWaitFor(int other) const {
    const auto intervenes = [&](int number) { return number > place && number <= other && !has(number); };
    const auto isWritten = [&](Place input) {
      return std::ranges::any_of(uses.writers[input.buffer], intervenes);
    };
    const auto isRead = [&](Place output) {
      return std::ranges::any_of(uses.readers[output.buffer],
                                 [&](int reader) { return reader != other && intervenes(reader); });
    };
    return other > place && std::ranges::none_of(task.inputs, isWritten) &&
           std::ranges::none_of(task.outputs, isRead);
  }

  /// To a loop just before it, which only shares an input with it.
  bool canGoBackTo(int other) const {
    const auto intervenes = [&](int writer) { return writer >= other && writer < place; };
    const auto isWritten = [&](Place input) {
      return std::ranges::any_of(uses.writers[input.buffer], intervenes);
    };
    return other < place && place - other <= nearTasks && !isUpdate(schedule, schedule.tasks[other]) &&
           std::ranges::none_of(task.inputs, isWritten);
  }

  bool has(int number) const { return std::ranges::count(members, number) > 0; }

  Schedule& schedule;
  const Uses& uses;
  std::vector<int> members;
  /// The number of the task in whose place it runs.
  int place;
  Task task;
  std::set<int> anchors;
};

bool isHead(const Schedule& schedule, const Task& task) {
  const Call& call = task.call;
  return isDenseProduct(call) && task.context->factory.has(productLoopOp) &&
         schedule.buffers[task.outputs[0].buffer].isTemporary() &&
         call.outputs[0].isDense(allAxes(call.outputs[0].shape.size()));
}

}  // namespace

const Op productLoopOp{.name = "product_loop"};

bool isDenseProduct(const Call& call) { return call.op == &matmulOp || call.op == &scaledMatmulOp; }

void joinProductLoops(Schedule& schedule, bool updates) {
  Uses uses(schedule);
  for (int head = 0; head < std::ssize(schedule.tasks); ++head) {
    if (!isHead(schedule, schedule.tasks[head])) continue;
    Group group(schedule, uses, head);
    while (group.grow(updates)) {
    }
    if (group.members.size() == 1) continue;
    for (const int member : group.members) schedule.tasks[member] = {};
    schedule.tasks[group.place] = std::move(group.task);
    uses = Uses(schedule);
  }
  std::erase_if(schedule.tasks, [](const Task& task) { return task.call.op == nullptr; });
}

}  // namespace trestle
