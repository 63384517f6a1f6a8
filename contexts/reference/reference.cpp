// The oracle: the five core ops as plain loops, computed in double. It runs every model.
#include "engine/context.h"
#include "engine/engine.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

struct View {
  View(const Operand& operand, void* data)
      : dtype(operand.dtype),
        shape(operand.shape),
        strides(broadcastStrides(shape, operand.strides, shape)),
        data(data) {}

  Number load(int64_t offset) const {
    return visit(dtype, [&]<class T>(T) {
      const T value = static_cast<const T*>(data)[offset];
      return std::is_integral_v<T> ? Number{.integer = convert<int64_t>(value)}
                                   : Number{.real = convert<double>(value)};
    });
  }
  Number at(const Dims& index) const { return load(dot(index, strides)); }
  void store(const Dims& index, Number value, DType type) const {
    visit(dtype, [&]<class T>(T) {
      static_cast<T*>(data)[dot(index, strides)] =
          isFloat(type) ? convert<T>(value.real) : convert<T>(value.integer);
    });
  }

  DType dtype;
  Dims shape;
  Dims strides;
  void* data;
};
using Views = std::vector<View>;

template <class F>
void forEach(const Dims& shape, const F& action) {
  Dims index = Dims::filled(shape.size(), 0);
  for (bool more = true; more; more = advance(index, shape)) action(index);
}

void runMap(const Attrs& attrs, Views& in, const View& out) {
  Expr body = attrs.expr("body");
  for (View& input : in) input.strides = broadcastStrides(input.shape, input.strides, out.shape);
  for (Dims& weights : body.positions)
    weights = broadcastStrides(Dims::filled(weights.size(), 0), weights, out.shape);
  std::vector<Number> values(body.code.size());
  forEach(out.shape, [&](const Dims& index) {
    for (size_t i = 0; i < values.size(); ++i) {
      const Instr& instr = body.code[i];
      const auto [a, b, c] = instr.args;
      switch (instr.prim) {
        case Prim::input: values[i] = in[instr.immediate.integer].at(index); break;
        case Prim::constant: values[i] = instr.immediate; break;
        case Prim::position:
          values[i] = {.integer = dot(index, body.positions[instr.immediate.integer])};
          break;
        default: values[i] = evaluate(instr, body.code[a].type, values[a], values[b], values[c]);
      }
    }
    out.store(index, values[body.results[0]], body.code[body.results[0]].type);
  });
}

/// Combines each element of x into the element of `out` that `target` picks, if it picks one.
template <class F>
void accumulate(Prim combine, const View& x, const View& out, const F& target) {
  const Instr step{combine, computeType(x.dtype)};
  const Dims dense = broadcastStrides(out.shape, denseStrides(out.shape), out.shape);
  std::vector<Number> totals(out.shape.count(), identity(combine, step.type));
  forEach(x.shape, [&](const Dims& index) {
    if (const std::optional<Dims> to = target(index)) {
      Number& total = totals[dot(*to, dense)];
      total = evaluate(step, step.type, total, x.at(index));
    }
  });
  forEach(out.shape, [&](const Dims& index) { out.store(index, totals[dot(index, dense)], step.type); });
}

void runReduce(const Attrs& attrs, Views& in, const View& out) {
  accumulate(static_cast<Prim>(attrs.integer("combine")), in[0], out,
             [](const Dims& index) { return index; });
}

/// `index` with its place along the axis looked up in `positions`, unless that lies outside `indexed`.
std::optional<Dims> lookUp(const Dims& index, int64_t axis, const View& positions, const View& indexed) {
  const int64_t place = positions.at({index[axis]}).integer;
  return place >= 0 && place < indexed.shape[axis] ? std::optional(index.with(axis, place)) : std::nullopt;
}

void runGather(const Attrs& attrs, Views& in, const View& out) {
  const int64_t axis = attrs.integer("axis");
  forEach(out.shape, [&](const Dims& index) {
    const std::optional<Dims> from = lookUp(index, axis, in[1], in[0]);
    out.store(index, from ? in[0].at(*from) : Number{}, out.dtype);
  });
}

void runScatterAdd(const Attrs& attrs, Views& in, const View& out) {
  const int64_t axis = attrs.integer("axis");
  accumulate(Prim::add, in[0], out, [&](const Dims& index) { return lookUp(index, axis, in[1], out); });
}

void runMatmul(const Attrs& /*attrs*/, Views& in, const View& out) {
  const View& a = in[0];
  const View& b = in[1];
  forEach(out.shape, [&](const Dims& index) {
    const int64_t row = dot(index.with(-1, 0), a.strides);
    const int64_t column = dot(index.with(-2, 0), b.strides);
    double total = 0;
    for (int64_t k = 0; k < a.shape[-1]; ++k) {
      total += a.load(row + (k * a.strides[-1])).real * b.load(column + (k * b.strides[-2])).real;
    }
    out.store(index, {.real = total}, DType::f64);
  });
}

class PlainKernel final : public Kernel {
 public:
  using Function = void (*)(const Attrs&, Views&, const View&);
  PlainKernel(Call call, Function function) : call_(std::move(call)), function_(function) {}

  void run(const Launch& launch) override {
    Views inputs;
    for (size_t i = 0; i < call_.inputs.size(); ++i) inputs.emplace_back(call_.inputs[i], launch.inputs[i]);
    function_(call_.attrs, inputs, {call_.outputs[0], launch.outputs[0]});
  }

 private:
  Call call_;
  Function function_;
};

class ReferenceContext final : public Context {
 public:
  ReferenceContext() {
    add(mapOp, runMap);
    add(reduceOp, runReduce);
    add(matmulOp, runMatmul);
    add(gatherOp, runGather);
    add(scatterAddOp, runScatterAdd);
  }

  std::string detail() const override {
    return "plain loops in double precision, for checking other engines";
  }

 private:
  void add(const Op& op, PlainKernel::Function function) {
    factory.add(op, {.create = [=](const Call& call, Stream&) {
                  return std::make_unique<PlainKernel>(call, function);
                }});
  }
};

const bool registered =
    Engine::Global().registerContext("reference", {[] { return std::make_unique<ReferenceContext>(); }});

}  // namespace
}  // namespace trestle
