// trestle.node: the table of operations, called at once or on a lane. index.js builds the package on it.
#include <napi.h>

#include <cmath>
#include <cstdio>

#include "bindings/node/lane.h"
#include "tensor/create.h"

namespace trestle::bindings {
namespace {

using Info = const Napi::CallbackInfo&;

/// One for each thread of JavaScript that loads the package.
struct Package {
  Napi::FunctionReference tensorClass;
  Napi::FunctionReference makeError;
  Napi::ThreadSafeFunction receive;
  std::vector<std::weak_ptr<Lane>> lanes;

  static Package& of(Napi::Env env) { return *env.GetInstanceData<Package>(); }
  void closeLanes() const {
    for (const std::weak_ptr<Lane>& each : lanes) {
      if (const std::shared_ptr<Lane> lane = each.lock()) lane->close();
    }
  }
};

/// JavaScript has thrown, and that is still pending; or its worker is being terminated, for which
/// node-addon-api's own calls would abort the process.
struct Interrupted : std::exception {};

Napi::Value callScript(const Napi::Function& function, const std::vector<napi_value>& arguments) {
  napi_value result = nullptr;
  if (napi_call_function(function.Env(), function.Env().Undefined(), function, arguments.size(),
                         arguments.data(), &result) != napi_ok)
    throw Interrupted();
  return {function.Env(), result};
}

Napi::Object newTensor(Napi::Env env) {
  napi_value result = nullptr;
  if (napi_new_instance(env, Package::of(env).tensorClass.Value(), 0, nullptr, &result) != napi_ok)
    throw Interrupted();
  return {env, result};
}

constexpr double largestExact = 0x1p53;
constexpr std::pair<napi_typedarray_type, DType> arrayTypes[] = {
    {napi_float32_array, DType::f32},  {napi_float64_array, DType::f64},
    {napi_bigint64_array, DType::i64}, {napi_int32_array, DType::i32},
    {napi_uint32_array, DType::u32},   {napi_int8_array, DType::i8},
    {napi_uint8_array, DType::u8},     {napi_uint8_clamped_array, DType::u8},
    {napi_uint8_array, DType::boolean}};

/// What a JavaScript object holds: a tensor or an Object, or nothing once it is disposed of.
struct Content {
  static constexpr napi_type_tag tag{0x9d1c'57e2'7a40'4b13, 0xa6f8'03c9'5be1'd274};

  Value value;
  /// What the collector was told, so that it knows when it is worth running.
  int64_t bytes = 0;

  static Napi::Value attach(const Napi::Object& object, const Value& value, int64_t bytes) {
    const auto finalize = [](napi_env env, void* content, void* /*hint*/) {
      std::unique_ptr<Content>(static_cast<Content*>(content))->clear(env);
    };
    napi_wrap(object.Env(), object, new Content{value, bytes}, finalize, nullptr, nullptr);
    napi_type_tag_object(object.Env(), object, &tag);
    Napi::MemoryManagement::AdjustExternalMemory(object.Env(), bytes);
    return object;
  }

  static Content* of(const Napi::Value& object) {
    bool isOurs = false;
    void* content = nullptr;
    if (object.IsObject()) napi_check_object_type_tag(object.Env(), object, &tag, &isOurs);
    if (isOurs) napi_unwrap(object.Env(), object, &content);
    return static_cast<Content*>(content);
  }

  void clear(napi_env env) {
    value = {};
    int64_t total = 0;
    napi_adjust_external_memory(env, -std::exchange(bytes, 0), &total);
  }
};

Napi::Value toScript(Napi::Env env, const Value& value) {
  if (const auto* tensor = value.as<Tensor>()) {
    const int64_t stored = tensor->hasValues() ? extent(tensor->shape(), tensor->strides()) : 0;
    return Content::attach(newTensor(env), value, byteSize(tensor->dtype(), stored));
  }
  if (const auto* flag = value.as<bool>()) return Napi::Boolean::New(env, *flag);
  if (value.as<int64_t>() && std::abs(value.real()) >= largestExact)
    return Napi::BigInt::New(env, value.integer());
  if (value.isNumber()) return Napi::Number::New(env, value.real());
  if (const auto* text = value.as<std::string>()) return Napi::String::New(env, *text);
  if (const auto* array = value.as<ArrayPointer>()) return toScript(env, (*array)->wrapOn("cpu"));
  if (const auto* object = value.as<std::shared_ptr<Object>>())
    return Content::attach(Napi::Object::New(env), value, (*object)->bytes);
  if (const auto* list = value.as<List>()) {
    Napi::Array items = Napi::Array::New(env, list->size());
    for (uint32_t i = 0; i < list->size(); ++i) items.Set(i, toScript(env, (*list)[i]));
    return items;
  }
  if (value.isNothing()) return env.Null();
  Napi::Object members = Napi::Object::New(env);
  for (const Member& member : value.members()) members.Set(member.key, toScript(env, member.value));
  return members;
}

/// Its memory, with no owner.
HostArray viewOf(const Napi::Value& source) {
  napi_typedarray_type type{};
  size_t length = 0;
  void* data = nullptr;
  const bool isTyped =
      napi_get_typedarray_info(source.Env(), source, &type, &length, &data, nullptr, nullptr) == napi_ok;
  const auto* found = std::ranges::find(arrayTypes, type, &std::pair<napi_typedarray_type, DType>::first);
  if (!isTyped || found == std::end(arrayTypes))
    throw KindError("expected a Float32, Float64, BigInt64, Int32, Uint32, Int8 or Uint8 array");
  return {{found->second, {static_cast<int64_t>(length)}},
          {1},
          {std::shared_ptr<void>(), static_cast<std::byte*>(data)}};
}

/// Converts the arguments of one call.
struct Reader {
  /// For a call on a lane, which must hold nothing of JavaScript's.
  Lane* lane = nullptr;
  int64_t job = 0;
  std::vector<Napi::Value> callbacks;

  Value read(const Napi::Value& source, int depth = 0) {
    if (depth++ > mostNesting) throw KindError("arrays and objects nest at most {} deep", mostNesting);
    switch (source.Type()) {
      case napi_undefined:
      case napi_null: return {};
      case napi_boolean: return source.As<Napi::Boolean>().Value();
      case napi_number: return number(source.As<Napi::Number>().DoubleValue());
      case napi_bigint: return integer(source.As<Napi::BigInt>());
      case napi_string: return source.As<Napi::String>().Utf8Value();
      case napi_function: return callback(source.As<Napi::Function>());
      case napi_object: return object(source.As<Napi::Object>(), depth);
      default: throw KindError("Trestle has no use for a symbol");
    }
  }

 private:
  static Value number(double real) {
    const bool isWhole =
        std::abs(real) <= largestExact && real == std::floor(real) && (real != 0 || !std::signbit(real));
    return isWhole ? Value(static_cast<int64_t>(real)) : Value(real);
  }

  static Value integer(const Napi::BigInt& source) {
    bool isExact = false;
    const int64_t integer = source.Int64Value(&isExact);
    if (!isExact) throw InputError("{} does not fit 64 bits", source.ToString().Utf8Value());
    return integer;
  }

  Callback callback(const Napi::Function& function) {
    if (lane) {
      callbacks.push_back(function);
      return lane->callback(job, std::ssize(callbacks) - 1);
    }
    return [held = std::make_shared<Napi::FunctionReference>(Napi::Persistent(function))](const List& given) {
      std::vector<napi_value> arguments;
      for (const Value& argument : given) arguments.push_back(toScript(held->Env(), argument));
      return Reader().read(callScript(held->Value(), arguments));
    };
  }

  Value object(const Napi::Object& source, int depth) {
    if (const Content* content = Content::of(source)) {
      if (content->value.isNothing()) throw InputError("this has been disposed of");
      return lane && content->value.as<Tensor>() ? Value(content->value.array()) : content->value;
    }
    if (source.IsTypedArray()) return HostArray::owning(viewOf(source).copy());
    if (source.IsPromise()) throw KindError("this is a promise; await it first");
    if (source.IsArray()) {
      List items;
      for (uint32_t i = 0; i < source.As<Napi::Array>().Length(); ++i)
        items.push_back(read(source.Get(i), depth));
      return items;
    }
    Record members;
    const Napi::Array keys = source.GetPropertyNames();
    for (uint32_t i = 0; i < keys.Length(); ++i)
      members.push_back({keys.Get(i).ToString().Utf8Value(), read(source.Get(keys.Get(i)), depth)});
    return members;
  }
};

Napi::Value toError(Napi::Env env, const std::exception_ptr& problem) {
  const auto make = [&](const char* kind, const char* message) {
    return callScript(Package::of(env).makeError.Value(),
                      {Napi::String::New(env, kind), Napi::String::New(env, withOwnOptions(message))});
  };
  try {
    std::rethrow_exception(problem);
  } catch (const Napi::Error& error) {
    return error.Value();
  } catch (const KindError& error) {
    return make("type", error.what());
  } catch (const InputError& error) {
    return make("input", error.what());
  } catch (const std::exception& error) {
    return make("other", error.what());
  }
}

void raise(Napi::Env env, const std::exception_ptr& problem) {
  try {
    napi_throw(env, toError(env, problem));
  } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): that takes its place.
  }
}

void define(Napi::Object& target, const std::string& name, std::function<Napi::Value(Info)> body) {
  const auto guarded = [body = std::move(body)](Info info) {
    try {
      return body(info);
    } catch (...) {
      raise(info.Env(), std::current_exception());
      return Napi::Value();
    }
  };
  target.Set(name, Napi::Function::New(target.Env(), guarded, name));
}

Napi::Value callNow(const Operation& operation, Info info) {
  Reader reader;
  List values;
  values.reserve(operation.parameters.size());
  for (size_t i = 0; i < info.Length(); ++i) values.push_back(reader.read(info[i]));
  return toScript(info.Env(), operation.call(std::move(values), [] {}));
}

/// (typed array, shape). index.js sees to it that the memory stays where it is.
Napi::Value wrapTypedArray(Info info) {
  HostArray array = viewOf(info[0]);
  array.data = {std::make_shared<Napi::ObjectReference>(Napi::Persistent(info[0].ToObject())),
                array.data.get()};
  return toScript(info.Env(),
                  operation("reshape").call({array.wrapOn("cpu"), Reader().read(info[1])}, [] {}));
}

Napi::Value toTypedArray(Info info) {
  const Tensor x = Reader().read(info[0]).tensor().detach();
  const DType dtype = isFloat(x.dtype()) ? computeType(x.dtype()) : arithmeticType(x.dtype());
  const Array values = toArray(cast(x, dtype));
  Napi::ArrayBuffer buffer = Napi::ArrayBuffer::New(info.Env(), values.bytes().size());
  std::copy_n(values.bytes().data(), values.bytes().size(), static_cast<std::byte*>(buffer.Data()));
  const auto type =
      std::ranges::find(arrayTypes, dtype, &std::pair<napi_typedarray_type, DType>::second)->first;
  napi_value array = nullptr;
  napi_create_typedarray(info.Env(), type, values.count(), buffer, 0, &array);
  return {info.Env(), array};
}

void deliver(Napi::Env env, const Napi::Function& receive, const Lane::News& news) {
  const Napi::Value value = news.problem ? toError(env, news.problem) : toScript(env, news.value);
  callScript(receive, {toScript(env, news.job), news.callback ? toScript(env, *news.callback) : env.Null(),
                       Napi::Boolean::New(env, news.problem != nullptr), value});
}

/// An object with the methods of a new Lane, which ends when it is closed or they have all been collected.
Napi::Value createLane(Info info) {
  Package& package = Package::of(info.Env());
  const auto lane = std::make_shared<Lane>([receive = package.receive](Lane::News news) {
    receive.NonBlockingCall([news = std::move(news)](Napi::Env env, const Napi::Function& function) {
      try {
        if (env != nullptr) deliver(env, function, news);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the thread is being terminated.
      }
    });
  });
  std::erase_if(package.lanes, [](const std::weak_ptr<Lane>& each) { return each.expired(); });
  package.lanes.push_back(lane);

  Napi::Object methods = Napi::Object::New(info.Env());
  // (job, operation, arguments, fromCallback). Returns the functions among the arguments, by their numbers.
  define(methods, "submit", [lane](Info call) {
    Reader reader{lane.get(), call[0].ToNumber().Int64Value()};
    lane->submit(reader.job, operation(call[1].ToString().Utf8Value()), reader.read(call[2]).items(),
                 call[3].ToBoolean());
    Napi::Array callbacks = Napi::Array::New(call.Env());
    for (const Napi::Value& callback : reader.callbacks) callbacks.Set(callbacks.Length(), callback);
    return callbacks;
  });
  define(methods, "answer", [lane](Info call) { return lane->answer(call[0].ToBoolean()), Napi::Value(); });
  define(methods, "cancel",
         [lane](Info call) { return lane->cancel(call[0].ToNumber().Int64Value()), Napi::Value(); });
  define(methods, "close", [lane](Info) { return lane->close(), Napi::Value(); });
  return methods;
}

/// (Tensor, makeError, receive).
Napi::Value start(Info info) {
  Napi::Env env = info.Env();
  auto* package = new Package{
      Napi::Persistent(info[0].As<Napi::Function>()), Napi::Persistent(info[1].As<Napi::Function>()),
      Napi::ThreadSafeFunction::New(env, info[2].As<Napi::Function>(), "trestle", 0, 1)};
  env.SetInstanceData(package);
  package->receive.Unref(env);
  // Hooks run last to first, so the lanes end before `receive` does.
  napi_add_env_cleanup_hook(env, [](void* own) { static_cast<Package*>(own)->closeLanes(); }, package);
  return {};
}

Napi::Object publish(Napi::Env env, Napi::Object exports) {
  setWarningHandler([](const std::string& message) {
    std::fprintf(stderr, "warning: %s\n", withOwnOptions(message).c_str());
  });
  Napi::Object table = Napi::Object::New(env);
  for (const Operation& each : operations()) {
    define(table, each.name, [&each](Info info) { return callNow(each, info); });
    table.Get(each.name).ToObject().Set("isMethod", each.isMethod());
  }
  exports.Set("operations", table);
  define(exports, "start", start);
  define(exports, "wrap", wrapTypedArray);
  define(exports, "toTypedArray", toTypedArray);
  define(exports, "createLane", createLane);
  define(exports, "closeLanes",
         [](Info info) { return Package::of(info.Env()).closeLanes(), Napi::Value(); });
  define(exports, "keepAlive", [](Info info) {
    const Napi::ThreadSafeFunction& receive = Package::of(info.Env()).receive;
    return info[0].ToBoolean() ? receive.Ref(info.Env()) : receive.Unref(info.Env()), Napi::Value();
  });
  define(exports, "isDisposed", [](Info info) {
    const Content* content = Content::of(info[0]);
    return Napi::Boolean::New(info.Env(), content && content->value.isNothing());
  });
  define(exports, "dispose", [](Info info) {
    if (Content* content = Content::of(info[0])) content->clear(info.Env());
    return Napi::Value();
  });
  return exports;
}

}  // namespace

NODE_API_MODULE(trestle, publish)  // NOLINT

}  // namespace trestle::bindings
