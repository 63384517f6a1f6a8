// trestle._core: the table of operations as functions, and the Tensor class.
#include <chrono>

#include "bindings/common/operation.h"
#include "bindings/python/arrays.h"

namespace trestle::bindings {
namespace {

using namespace nb::literals;
using Clock = std::chrono::steady_clock;

struct Handle {
  std::shared_ptr<Object> object;
};

// The module holds these.
nb::handle errorType;
nb::handle inputErrorType;
nb::handle warningType;

/// File names and messages need not be UTF-8.
nb::object toText(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

std::string fromText(nb::handle text) {
  const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

nb::object toPython(const Value& value) {
  if (const auto* tensor = value.as<Tensor>()) return nb::cast(*tensor);
  if (const auto* flag = value.as<bool>()) return nb::bool_(*flag);
  if (const auto* integer = value.as<int64_t>()) return nb::int_(*integer);
  if (const auto* real = value.as<double>()) return nb::float_(*real);
  if (const auto* text = value.as<std::string>()) return toText(*text);
  if (const auto* array = value.as<ArrayPointer>()) return toNumpy(*array);
  if (const auto* object = value.as<std::shared_ptr<Object>>()) return nb::cast(Handle{*object});
  if (const auto* list = value.as<List>()) {
    nb::list items;
    for (const Value& item : *list) items.append(toPython(item));
    return items;
  }
  if (value.isNothing()) return nb::none();
  nb::dict members;
  for (const Member& member : value.members()) members[toText(member.key)] = toPython(member.value);
  return members;
}

Value toValue(nb::handle source, int depth = 0);

/// It may be called and destroyed without the GIL.
Callback toCallback(nb::handle function) {
  const std::shared_ptr<PyObject> held(function.inc_ref().ptr(), [](PyObject* object) {
    if (const nb::detail::cleanup_guard guard{}) nb::handle(object).dec_ref();
  });
  return [held](const List& arguments) {
    const nb::gil_scoped_acquire acquire;
    return toValue(nb::handle(held.get())(*toPython(arguments)));
  };
}

Value toValue(nb::handle source, int depth) {
  PyObject* const object = source.ptr();
  if (depth++ > mostNesting) throw KindError("lists and dicts nest at most {} deep", mostNesting);
  if (nb::isinstance<Tensor>(source)) return nb::cast<const Tensor&>(source);
  if (source.is_none()) return {};
  if (PyBool_Check(object)) return object == Py_True;
  if (int64_t integer = 0; PyLong_Check(object)) {
    if (!nb::try_cast(source, integer)) throw InputError("{} does not fit 64 bits", nb::repr(source).c_str());
    return integer;
  }
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyUnicode_Check(object)) return fromText(source);
  if (nb::isinstance<Handle>(source)) return nb::cast<const Handle&>(source).object;
  if (PyList_Check(object) || PyTuple_Check(object) || PyRange_Check(object)) {
    List items;
    for (const nb::handle item : source) items.push_back(toValue(item, depth));
    return items;
  }
  if (PyDict_Check(object)) {
    Record members;
    for (const auto [key, value] : nb::borrow<nb::dict>(source))
      members.push_back({fromText(nb::str(key)), toValue(value, depth)});
    return members;
  }
  if (PySlice_Check(object)) {
    Record members;
    for (const char* key : {"start", "stop", "step"})
      members.push_back({key, toValue(source.attr(key), depth)});
    return members;
  }
  if (object == Py_Ellipsis) return std::string("...");
  // One of NumPy's scalars.
  if (!nb::hasattr(source, "__len__") && nb::hasattr(source, "item"))
    return toValue(source.attr("item")(), depth);
  if (nb::hasattr(source, "__dlpack__")) return borrowArray(source);
  if (nb::hasattr(source, "__fspath__")) return toValue(source.attr("__fspath__")(), depth);
  if (nb::hasattr(source, "__array__")) return toValue(source.attr("__array__")(), depth);
  if (PyCallable_Check(object) != 0) return toCallback(source);
  throw KindError("Trestle has no use for a {}", nb::inst_name(source).c_str());
}

/// The library may warn in any thread, and a warning may be set to raise, so they wait here for a safe
/// moment.
class Warnings {
 public:
  static void add(const std::string& message) {
    const std::scoped_lock lock(mutex);
    waiting.push_back(withOwnOptions(message));
  }

  static void issue() {
    std::unique_lock lock(mutex);
    const std::vector<std::string> messages = std::exchange(waiting, {});
    lock.unlock();
    for (const std::string& message : messages) {
      if (PyErr_WarnFormat(warningType.ptr(), 2, "%s", message.c_str()) != 0) throw nb::python_error();
    }
  }

 private:
  static inline std::mutex mutex;
  static inline std::vector<std::string> waiting;
};

nb::object call(const Operation& operation, List values) {
  // Taking the GIL can mean waiting for another thread's turn, so it is rare.
  constexpr auto interval = std::chrono::milliseconds(100);
  Clock::time_point due;
  const Poll poll = [&due, interval] {
    const Clock::time_point now = Clock::now();
    if (due == Clock::time_point()) due = now + interval;
    if (now < due) return;
    const nb::gil_scoped_acquire acquire;
    Warnings::issue();
    WithoutGil::checkExit();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    due = Clock::now() + interval;
  };
  Value result;
  try {
    const WithoutGil released;
    result = operation.call(std::move(values), poll);
  } catch (...) {
    Warnings::issue();
    throw;
  }
  Warnings::issue();
  return toPython(result);
}

nb::object call(const Operation& operation, std::initializer_list<nb::handle> first, nb::handle more = {},
                nb::handle named = {}) {
  List values;
  values.reserve(operation.parameters.size());
  for (const nb::handle argument : first) values.push_back(toValue(argument));
  if (!more.is_valid()) return call(operation, std::move(values));
  for (const nb::handle argument : nb::borrow<nb::tuple>(more)) values.push_back(toValue(argument));
  const size_t given = values.size();
  for (const auto [key, argument] : nb::borrow<nb::dict>(named)) {
    const std::string name = fromText(key);
    const size_t number = std::ranges::find(operation.parameters, name) - operation.parameters.begin();
    if (number == operation.parameters.size() || number < given)
      throw KindError("{}({}) cannot take '{}' here", operation.name, join(operation.parameters), name);
    values.resize(operation.parameters.size());
    values[number] = toValue(argument);
  }
  return call(operation, std::move(values));
}

void translate(const std::exception_ptr& problem, void* /*payload*/) {
  const auto raise = [](nb::handle type, const Error& error) {
    PyErr_SetObject(type.ptr(), toText(withOwnOptions(error.what())).ptr());
  };
  try {
    std::rethrow_exception(problem);
  } catch (const KindError& error) {
    raise(PyExc_TypeError, error);
  } catch (const InputError& error) {
    raise(inputErrorType, error);
  } catch (const Error& error) {
    raise(errorType, error);
  }
}

void addErrors(nb::module_& module) {
  const auto add = [&](const std::string& name, nb::handle bases, const char* doc) {
    const nb::object type =
        nb::steal(PyErr_NewExceptionWithDoc(("trestle." + name).c_str(), doc, bases.ptr(), nullptr));
    module.attr(name.c_str()) = type;
    return type.inc_ref();
  };
  errorType = add("Error", PyExc_RuntimeError, "A failure of a device, a disk or a run.");
  inputErrorType = add("InputError", nb::make_tuple(errorType, nb::handle(PyExc_ValueError)),
                       "A bad argument, setting or file.");
  warningType = add("TrestleWarning", PyExc_UserWarning, "Something that does not stop the work.");
  nb::register_exception_translator(translate);
  setWarningHandler(Warnings::add);
}

void addOperators(nb::class_<Tensor>& tensor) {
  const auto binary = [&](const std::string& name, const std::string& op, bool isReflected = false) {
    tensor.def(("__" + name + "__").c_str(),
               [&op = operation(op), isReflected](nb::handle x, nb::handle y) -> nb::object {
                 try {
                   return isReflected ? call(op, {y, x}) : call(op, {x, y});
                 } catch (const KindError&) {
                   return nb::not_implemented();
                 }
               },
               "other"_a.none());
  };
  for (const char* name : {"eq", "ne", "lt", "le", "gt", "ge"}) binary(name, name);
  for (const auto& [name, op] :
       std::initializer_list<std::pair<std::string, std::string>>{{"add", "add"},
                                                                  {"sub", "sub"},
                                                                  {"mul", "mul"},
                                                                  {"truediv", "div"},
                                                                  {"pow", "pow"},
                                                                  {"matmul", "matmul"},
                                                                  {"and", "logical_and"},
                                                                  {"or", "logical_or"},
                                                                  {"xor", "logical_xor"}}) {
    binary(name, op);
    binary("r" + name, op, true);
  }
  for (const auto& [name, op] : {std::pair("__iadd__", "_add_in_place"),
                                 {"__isub__", "_sub_in_place"},
                                 {"__imul__", "_mul_in_place"},
                                 {"__itruediv__", "_div_in_place"}}) {
    tensor.def(name,
               [&op = operation(op)](nb::handle x, nb::handle y) { return call(op, {x, y}), nb::borrow(x); });
  }
  const auto indices = [](nb::handle index) {
    return PyTuple_Check(index.ptr()) ? nb::borrow(index) : nb::make_tuple(index);
  };
  tensor.def(
      "__getitem__",
      [&get = operation("_get"), indices](nb::handle x, nb::handle index) {
        return call(get, {x, indices(index)});
      },
      "index"_a.none());
  tensor.def(
      "__setitem__",
      [&set = operation("_set"), indices](nb::handle x, nb::handle index, nb::handle value) {
        call(set, {x, indices(index), value});
      },
      "index"_a.none(), "value"_a);
  // NumPy then leaves `array + tensor` to the tensor.
  tensor.attr("__array_priority__") = 1000;
}

void addReading(nb::class_<Tensor>& tensor) {
  const auto unary = [](const char* name) {
    return [&op = operation(name)](nb::handle x) { return call(op, {x}); };
  };
  for (const auto& [name, op] : {std::pair("__neg__", "neg"),
                                 {"__abs__", "abs"},
                                 {"__invert__", "logical_not"},
                                 {"__repr__", "_text"}}) {
    tensor.def(name, unary(op));
  }
  for (const auto& [name, op] : {std::pair("dtype", "_dtype"),
                                 {"engine", "_engine"},
                                 {"grad", "_grad"},
                                 {"requires_grad", "_requires_grad"},
                                 {"T", "transpose"}}) {
    tensor.def_prop_ro(name, unary(op));
  }
  for (const auto& [name, type] :
       {std::pair("__bool__", &PyBool_Type), {"__int__", &PyLong_Type}, {"__float__", &PyFloat_Type}}) {
    tensor.def(name, [item = unary("item"), type = nb::handle(type)](nb::handle x) { return type(item(x)); });
  }
  tensor.def("__format__", [item = unary("item")](nb::handle x, nb::handle spec) {
    return nb::builtins()["format"](nb::len(spec) == 0 ? nb::object(nb::repr(x)) : item(x), spec);
  });
  const auto length = [](const Tensor& x) {
    if (x.rank() == 0) throw KindError("a tensor with no axes has no length");
    return x.size(0);
  };
  tensor.def_prop_ro("shape", [](const Tensor& x) { return nb::tuple(toPython(x.shape())); })
      .def_prop_ro("ndim", &Tensor::rank)
      .def("__len__", length)
      .def("__hash__", [](const Tensor& x) { return x.id().first; })
      .def("__iter__",
           [](nb::handle x) {
             return nb::builtins()["map"](x.attr("__getitem__"), nb::builtins()["range"](nb::len(x)));
           })
      .def("numpy", [](const Tensor& x) { return toNumpy(x); })
      .def(
          "__array__",
          [](const Tensor& x, nb::handle dtype, nb::handle copies) {
            return nb::module_::import_("numpy").attr("array")(toNumpy(x), dtype, "copy"_a = copies);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", dlpackDevice)
      .def("__dlpack__", toDlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none());
}

void addOperations(nb::module_& module, nb::class_<Tensor>& tensor) {
  for (const Operation& op : operations()) {
    const std::string doc = fmt::format("{}({})", op.name, join(op.parameters));
    const char* name = op.name.c_str();
    module.def(
        name, [&op](const nb::args& all, const nb::kwargs& named) { return call(op, {}, all, named); },
        doc.c_str());
    if (op.isMethod()) {
      tensor.def(
          name,
          [&op](nb::handle x, const nb::args& more, const nb::kwargs& named) {
            return call(op, {x}, more, named);
          },
          doc.c_str());
    }
  }
}

}  // namespace
}  // namespace trestle::bindings

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace trestle::bindings;
  // A gradient that is written in Python can hold its own tensors until the end.
  nb::set_leak_warnings(false);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(WithoutGil::sendOthersOut));
  addErrors(module);
  const nb::class_<Handle> handle(module, "_Handle");
  nb::class_<trestle::Tensor> tensor(module, "Tensor", "Values on an engine. Its views share its memory.");
  tensor.attr("__module__") = "trestle";
  addOperations(module, tensor);
  addOperators(tensor);
  addReading(tensor);
  module.def("from_dlpack", fromDlpack, "source"_a);
}
