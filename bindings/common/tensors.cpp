// Eager tensors, and what a hand-written training loop needs.
#include "bindings/common/operation.h"
#include "graph/version.h"
#include "model/descent.h"
#include "tensor/tensor.h"

namespace trestle::bindings {
namespace {

using A = const Arguments&;

template <class T>
struct Boxed final : Object {
  template <class... Args>
  explicit Boxed(Args&&... args) : value(std::forward<Args>(args)...) {}
  T value;
};

template <class T, class... Args>
Value box(Args&&... args) {
  return std::shared_ptr<Object>(new Boxed<T>(std::forward<Args>(args)...));  // NOLINT(*-make-shared)
}

template <class T>
T& unbox(A a) {
  return a.object<Boxed<T>>(0).value;
}

Term term(A a, size_t number) {
  if (const auto* flag = a[number].as<bool>()) return *flag;
  if (const auto* integer = a[number].as<int64_t>()) return *integer;
  if (const auto* real = a[number].as<double>()) return *real;
  return a.tensor(number);
}

/// One that is too large for an int stays out of range.
int axis(A a, size_t number, int usual) {
  return static_cast<int>(std::clamp<int64_t>(a.integer(number, usual), INT32_MIN, INT32_MAX));
}
int axis(A a, size_t number) { return axis(a, number, static_cast<int>(a[number].integer())); }
Axes axes(A a, size_t number) { return a.has(number) ? Axes(a[number].dims()) : Axes(); }
std::optional<DType> dtype(A a, size_t number) {
  return a.has(number) ? std::optional(a[number].dtype()) : std::nullopt;
}
DType dtypeOrFloat(A a, size_t number) { return dtype(a, number).value_or(DType::f32); }

/// A slice is a record of start, stop and step; nothing is a new axis; and "..." is all the other axes.
std::vector<Index> indices(const Value& list) {
  std::vector<Index> all;
  for (const Value& index : list.items()) {
    const auto bound = [&](const char* key) {
      return index[key].isNothing() ? std::nullopt : std::optional(index[key].integer());
    };
    if (index.isNothing()) {
      all.emplace_back(newAxis);
    } else if (index.as<Record>()) {
      for (const Member& member : index.members()) {
        if (member.key != "start" && member.key != "stop" && member.key != "step")
          throw KindError("a slice has a start, a stop and a step, and no '{}'", member.key);
      }
      all.emplace_back(Slice{bound("start"), bound("stop"), bound("step").value_or(1)});
    } else if (index.as<std::string>() && index.text() == "...") {
      all.emplace_back(ellipsis);
    } else if (index.isArray() || index.as<List>()) {
      all.emplace_back(index.tensor(index.items().empty() ? std::optional(DType::i64) : std::nullopt));
    } else {
      all.emplace_back(index.integer());
    }
  }
  return all;
}

template <class Next>
Value nested(const Dims& shape, int axis, const Next& next) {
  if (axis == shape.size()) return next();
  List items;
  for (int64_t i = 0; i < shape[axis]; ++i) items.push_back(nested(shape, axis + 1, next));
  return items;
}

Value numbersOf(const Tensor& x, const Dims& shape) {
  const bool isReal = isFloat(x.dtype());
  const std::vector<double> reals = isReal ? x.toVector<double>() : std::vector<double>();
  const std::vector<int64_t> integers = isReal ? std::vector<int64_t>() : x.toVector<int64_t>();
  size_t i = 0;
  return nested(shape, 0, [&]() -> Value {
    if (isReal) return reals[i++];
    return x.dtype() == DType::boolean ? Value(integers[i++] != 0) : Value(integers[i++]);
  });
}

void addElementwise(Operations& table) {
  const auto unary = [&](const std::string& name, Tensor (*op)(const Tensor&)) {
    table.emplace_back(name + " x", [op](A a) { return op(a.tensor(0)); });
  };
  for (const auto& [name, op] : std::initializer_list<std::pair<const char*, Tensor (*)(const Tensor&)>>{
           {"square", square}, {"cube", cube},       {"abs", abs},         {"sign", sign},
           {"relu", relu},     {"floor", floor},     {"ceil", ceil},       {"round", round},
           {"sqrt", sqrt},     {"cbrt", cbrt},       {"exp", exp},         {"expm1", expm1},
           {"log", log},       {"log1p", log1p},     {"log2", log2},       {"log10", log10},
           {"sin", sin},       {"cos", cos},         {"tan", tan},         {"cot", cot},
           {"asin", asin},     {"acos", acos},       {"atan", atan},       {"acot", acot},
           {"tanh", tanh},     {"sigmoid", sigmoid}, {"erf", erf},         {"neg", operator- },
           {"copy", copy},     {"softmax", softmax}, {"contiguous", contiguous}}) {
    unary(name, op);
  }
  unary("is_nan", [](const Tensor& x) -> Tensor { return isNan(x); });
  unary("logical_not", [](const Tensor& x) -> Tensor { return ~x; });

  const auto binary = [&]<class Result>(const std::string& name, Result (*op)(const Term&, const Term&)) {
    table.emplace_back(name + " x y", [op](A a) -> Tensor { return op(term(a, 0), term(a, 1)); });
  };
  for (const auto& [name, op] :
       std::initializer_list<std::pair<const char*, Tensor (*)(const Term&, const Term&)>>{
           {"add", operator+ }, {"sub", operator- }, {"mul", operator* }, {"div", operator/ },
           {"pow", pow}, {"maximum", maximum}, {"minimum", minimum}}) {
    binary(name, op);
  }
  for (const auto& [name, op] :
       std::initializer_list<std::pair<const char*, Mask (*)(const Term&, const Term&)>>{
           {"eq", operator== }, {"ne", operator!= }, {"lt", operator< }, {"le", operator<= },
           {"gt", operator> }, {"ge", operator>= }}) {
    binary(name, op);
  }
  for (const auto& [name, op] :
       std::initializer_list<std::pair<const char*, void (*)(const Tensor&, const Term&)>>{
           {"_add", operator+= }, {"_sub", operator-= }, {"_mul", operator*= }, {"_div", operator/= }}) {
    table.emplace_back(std::string(name) + "_in_place x y",
                       [change = op](A a) { return change(a.tensor(0), term(a, 1)), Value(); });
  }
  table.insert(table.end(),
               {
                   {"logical_and x y", [](A a) -> Tensor { return a.tensor(0) & a.tensor(1); }},
                   {"logical_or x y", [](A a) -> Tensor { return a.tensor(0) | a.tensor(1); }},
                   {"logical_xor x y", [](A a) -> Tensor { return a.tensor(0) ^ a.tensor(1); }},
                   {"where condition yes no", [](A a) { return where(a.tensor(0), term(a, 1), term(a, 2)); }},
                   {"clip x low high", [](A a) { return clip(a.tensor(0), term(a, 1), term(a, 2)); }},
                   {"cast x dtype", [](A a) { return cast(a.tensor(0), a[1].dtype()); }},
               });
}

/// As in NumPy: over all elements unless there is an axis, which goes.
Tensor argExtreme(A a, Tensor (*op)(const Tensor&, int)) {
  const int along = axis(a, 1, 0);
  return squeeze(op(a.has(1) ? a.tensor(0) : reshape(a.tensor(0), {-1}), along), along);
}

Tensors both(const Sorted& sorted) { return {sorted.values, sorted.indices}; }

void addAlongAxes(Operations& table) {
  table.insert(
      table.end(),
      {
          {"sum x axis keepdims", [](A a) { return a.tensor(0).sum(axes(a, 1), a.flag(2)); }},
          {"mean x axis keepdims", [](A a) { return a.tensor(0).mean(axes(a, 1), a.flag(2)); }},
          {"max x axis keepdims", [](A a) { return a.tensor(0).max(axes(a, 1), a.flag(2)); }},
          {"min x axis keepdims", [](A a) { return a.tensor(0).min(axes(a, 1), a.flag(2)); }},
          {"var x axis keepdims correction",
           [](A a) { return a.tensor(0).var(axes(a, 1), a.flag(2), a.integer(3, 1)); }},
          {"any x axis",
           [](A a) -> Tensor { return Mask(cast(a.tensor(0), DType::boolean)).any(axes(a, 1)); }},
          {"all x axis",
           [](A a) -> Tensor { return Mask(cast(a.tensor(0), DType::boolean)).all(axes(a, 1)); }},
          {"argmax x axis", [](A a) { return argExtreme(a, argmax); }},
          {"argmin x axis", [](A a) { return argExtreme(a, argmin); }},
          {"cumsum x axis reverse", [](A a) { return cumsum(a.tensor(0), axis(a, 1), a.flag(2)); }},
          {"sort x axis descending", [](A a) { return sort(a.tensor(0), axis(a, 1, -1), a.flag(2)).values; }},
          {"argsort x axis descending", [](A a) { return argsort(a.tensor(0), axis(a, 1, -1), a.flag(2)); }},
          {"top_k x k axis largest",
           [](A a) { return both(topK(a.tensor(0), a[1].integer(), axis(a, 2, -1), a.flag(3, true))); }},
          {"matmul x y", [](A a) { return matmul(a.tensor(0), a.tensor(1)); }},
          {"concat parts axis", [](A a) { return concat(a[0].tensors(), axis(a, 1, 0)); }},
          {"stack parts axis", [](A a) { return stack(a[0].tensors(), axis(a, 1, 0)); }},
          {"reshape x shape...", [](A a) { return reshape(a.tensor(0), a[1].dims()); }},
          {"permute x axes...", [](A a) { return permute(a.tensor(0), a[1].dims()); }},
          {"expand x shape...", [](A a) { return expand(a.tensor(0), a[1].dims()); }},
          {"transpose x axis other",
           [](A a) { return transpose(a.tensor(0), axis(a, 1, -2), axis(a, 2, -1)); }},
          {"squeeze x axis",
           [](A a) { return a.has(1) ? squeeze(a.tensor(0), axis(a, 1)) : squeeze(a.tensor(0)); }},
          {"unsqueeze x axis", [](A a) { return unsqueeze(a.tensor(0), axis(a, 1)); }},
          {"flip x axis", [](A a) { return flip(a.tensor(0), axis(a, 1)); }},
          {"_get x index", [](A a) -> Tensor { return subscript(a.tensor(0), indices(a[1])); }},
          {"_set x index value", [](A a) { return assign(a.tensor(0), indices(a[1]), term(a, 2)), Value(); }},
          {"assign x value", [](A a) { return a.tensor(0).assign(term(a, 1)), Value(); }},
      });
}

Tensor newTensor(A a) {
  const std::optional<DType> wanted = dtype(a, 1);
  const Tensor x = a[0].as<Tensor>() ? copy(a.tensor(0).detach()) : a[0].tensor(wanted);
  return cast(x, wanted.value_or(x.dtype()));
}

Tensor range(A a) {
  const Term step = a.has(2) ? term(a, 2) : Term(1);
  return a.has(1) ? arange(term(a, 0), term(a, 1), step, dtype(a, 3))
                  : arange(0, term(a, 0), step, dtype(a, 3));
}

Value item(const Tensor& x) {
  if (x.count() != 1) throw InputError("{} is not a single value; reduce it first", toString(x.type()));
  return numbersOf(x, {});
}

void addMakingAndReading(Operations& table) {
  table.insert(
      table.end(),
      {
          {"tensor values dtype", newTensor},
          {"zeros shape dtype", [](A a) { return zeros(a[0].dims(), dtypeOrFloat(a, 1)); }},
          {"ones shape dtype", [](A a) { return ones(a[0].dims(), dtypeOrFloat(a, 1)); }},
          {"full shape value dtype", [](A a) { return full(a[0].dims(), term(a, 1), dtype(a, 2)); }},
          {"arange start stop step dtype", range},
          {"zeros_like x", [](A a) { return zerosLike(a.tensor(0)); }},
          {"ones_like x", [](A a) { return onesLike(a.tensor(0)); }},
          {"on x engine", [](A a) { return a.tensor(0).on(a[1].name()); }},
          {"item x", [](A a) { return item(a.tensor(0)); }},
          {"to_list x", [](A a) { return numbersOf(a.tensor(0), a.tensor(0).shape()); }},
          {"_shape x", [](A a) { return a.tensor(0).shape(); }},
          {"_dtype x", [](A a) { return std::string(toString(a.tensor(0).dtype())); }},
          {"_engine x", [](A a) { return a.tensor(0).engine(); }},
          {"_text x", [](A a) { return toString(a.tensor(0)); }},
          {"_random seed", [](A a) { return box<Random>(a[0].integer()); }},
          {"_uniform random shape dtype",
           [](A a) { return unbox<Random>(a).uniform(a[1].dims(), dtypeOrFloat(a, 2)); }},
          {"_normal random shape dtype",
           [](A a) { return unbox<Random>(a).normal(a[1].dims(), dtypeOrFloat(a, 2)); }},
          {"_integers random low high shape",
           [](A a) { return unbox<Random>(a).integers(a[1].integer(), a[2].integer(), a[3].dims()); }},
          {"_permutation random count", [](A a) { return unbox<Random>(a).permutation(a[1].integer()); }},
      });
}

List listOf(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

Value ownGradient(A a) {
  const Callback forward = a.callback(1);
  const Callback backward = a.callback(2);
  if (!forward || !backward) a[forward ? 2 : 1].refuse("a function");
  bool isList = false;
  const Tensors outputs = withGradient(
      a[0].tensors(),
      [&](const Tensors& inputs) {
        const Value result = forward(listOf(inputs));
        isList = result.as<List>() != nullptr;
        return isList ? result.tensors() : Tensors{result.tensor()};
      },
      [backward](const Gradient& given) {
        return backward({given.inputs, given.outputs, given.upstream}).tensors(true);
      });
  return isList ? Value(outputs) : Value(outputs[0]);
}

/// It is given its function at each call, so that it holds nothing that a language's collector cannot see.
struct Compilation {
  Callback function;
  bool givesList = false;
  Compiled compiled{[this](const Tensors& arguments) {
    const Value result = function(listOf(arguments));
    givesList = result.as<List>() != nullptr;
    return result.tensors();
  }};

  Value call(A a) {
    if (function) throw InputError("a compiled function cannot call itself");
    const std::unique_ptr<Callback, void (*)(Callback*)> forget(&function, [](Callback* f) { *f = nullptr; });
    function = a.callback(1);
    const Tensors results = compiled(a[2].tensors());
    return givesList ? Value(results) : Value(results.empty() ? Tensor() : results[0]);
  }
};

void addGradients(Operations& table) {
  table.insert(
      table.end(),
      {
          {"require_grad x required", [](A a) { return a.tensor(0).requireGrad(a.flag(1, true)); }},
          {"_requires_grad x", [](A a) { return a.tensor(0).requiresGrad(); }},
          {"_grad x", [](A a) { return a.tensor(0).grad(); }},
          {"zero_grad x", [](A a) { return a.tensor(0).zeroGrad(), Value(); }},
          {"detach x", [](A a) { return a.tensor(0).detach(); }},
          {"backward x seed keep_graph",
           [](A a) { return a.tensor(0).backward(a.has(1) ? a.tensor(1) : Tensor(), a.flag(2)), Value(); }},
          {"grad outputs inputs seeds create_graph keep_graph",
           [](A a) { return grad(a[0].tensors(), a[1].tensors(), {a[2].tensors(), a.flag(3), a.flag(4)}); }},
          {"with_gradient inputs forward backward", ownGradient},
          {"_compilation", [](A) { return box<Compilation>(); }},
          {"_compiled compilation function arguments", [](A a) { return unbox<Compilation>(a).call(a); }},
      });
}

template <class Base>
std::shared_ptr<Base> configured(const Registry<Base>& types, A a) {
  std::shared_ptr<Base> made = types.create(a[0].name());
  for (const Setting& setting : a[1].settings()) made->set(setting);
  return made;
}

Value callModule(A a) {
  const Tensors outputs = unbox<Module>(a)(a[1].tensors());
  return outputs.size() == 1 ? Value(outputs[0]) : Value(outputs);
}

Value weightsOf(const Module& module) {
  Record weights;
  for (const auto& [name, weight] : module.weights()) weights.push_back({name, weight});
  return weights;
}

/// Of modules and tensors.
Parameters parameters(const Value& list) {
  Parameters all;
  for (const Value& item : list.items()) {
    const auto* object = item.as<std::shared_ptr<Object>>();
    auto* module = object ? dynamic_cast<Boxed<Module>*>(object->get()) : nullptr;
    if (!module && !item.as<Tensor>()) item.refuse("modules and tensors");
    for (const Parameter& each : module ? module->value.parameters() : Parameters{item.tensor()})
      all.push_back(each);
  }
  return all;
}

void addLoops(Operations& table) {
  table.insert(
      table.end(),
      {
          {"_module type settings dtype seed",
           [](A a) {
             return box<Module>(configured(layerTypes(), a),
                                ModuleOptions{dtypeOrFloat(a, 2), static_cast<uint64_t>(a.integer(3, 0))});
           }},
          {"_forward module inputs", callModule},
          {"_loss module x label", [](A a) { return unbox<Module>(a).loss(a.tensor(1), a.tensor(2)); }},
          {"_set_training module training",
           [](A a) { return unbox<Module>(a).setTraining(a[1].flag()), Value(); }},
          {"_module_weights module", [](A a) { return weightsOf(unbox<Module>(a)); }},
          {"_descent type settings", [](A a) { return box<Descent>(configured(optimizerTypes(), a)); }},
          {"_step descent parameters", [](A a) { return unbox<Descent>(a).step(parameters(a[1])), Value(); }},
          {"_set_rate_factor descent factor",
           [](A a) { return unbox<Descent>(a).setRateFactor(a[1].real()), Value(); }},
      });
}

/// A NoGrad or an EngineScope, until `_leave`.
using Scope = std::shared_ptr<void>;

Value engines() {
  List all;
  for (const Engine::Status& status : Engine::Global().list())
    all.emplace_back(
        Record{{"name", status.name}, {"available", status.available}, {"detail", status.detail}});
  return all;
}

Value setOptions(A a) {
  const int64_t threads = a.integer(0, 0);
  if (threads < 0 || threads > 1024)
    throw InputError("threads is {}; give 1 to 1024, or 0 for all cores", threads);
  setRunOptions({static_cast<int>(threads), a.flag(1), a.flag(2)});
  return {};
}

void addEngines(Operations& table) {
  table.insert(
      table.end(),
      {
          {"_no_grad", [](A) { return box<Scope>(Scope(std::make_shared<NoGrad>())); }},
          {"_on_engine name product_dtype",
           [](A a) {
             return box<Scope>(Scope(std::make_shared<EngineScope>(a[0].name(), dtypeOrFloat(a, 1))));
           }},
          {"_leave scope", [](A a) { return unbox<Scope>(a).reset(), Value(); }},
          {"engines", [](A) { return engines(); }},
          {"load_plugin library", [](A a) { return Engine::Global().registerContext(a[0].name()), Value(); }},
          {"synchronize engine", [](A a) { return synchronize(a[0].name()), Value(); }},
          {"memory_in_use engine", [](A a) { return memoryStats(a.has(0) ? a[0].name() : "cpu").inUse; }},
          {"set_run_options threads tf32 deterministic", setOptions},
          {"_version", [](A) { return std::string(TRESTLE_VERSION); }},
      });
}

}  // namespace

void addTensorOperations(Operations& table) {
  for (const auto add :
       {addElementwise, addAlongAxes, addMakingAndReading, addGradients, addLoops, addEngines})
    add(table);
}

}  // namespace trestle::bindings
