#include "bindings/python/arrays.h"

#include <nanobind/ndarray.h>

#include "engine/engine.h"
#include "engine/queue.h"
#include "engine/ranks.h"
#include "tensor/create.h"

namespace trestle::bindings {
namespace {

using namespace nb::literals;
using Code = nb::dlpack::dtype_code;

constexpr int host = nb::device::cpu::value;
constexpr int cuda = nb::device::cuda::value;

constexpr std::pair<DType, Code> codes[] = {{DType::f32, Code::Float},
                                            {DType::f64, Code::Float},
                                            {DType::f16, Code::Float},
                                            {DType::bf16, Code::Bfloat},
                                            {DType::i64, Code::Int},
                                            {DType::i32, Code::Int},
                                            {DType::i8, Code::Int},
                                            {DType::u32, Code::UInt},
                                            {DType::u8, Code::UInt},
                                            {DType::boolean, Code::Bool},
                                            {DType::f8e4m3, Code::Float8_E4M3FN},
                                            {DType::f8e5m2, Code::Float8_E5M2}};

nb::dlpack::dtype dlpackType(DType dtype) {
  const auto* found = std::ranges::find(codes, dtype, &std::pair<DType, Code>::first);
  if (found == std::end(codes))
    throw nb::buffer_error(fmt::format("DLPack has no {}; cast it first", toString(dtype)).c_str());
  return {static_cast<uint8_t>(found->second), static_cast<uint8_t>(8 * byteSize(dtype, 1)), 1};
}

DType ownType(nb::dlpack::dtype given) {
  for (const auto& [dtype, code] : codes) {
    if (dlpackType(dtype) == given) return dtype;
  }
  throw KindError("Trestle has no dtype for these {}-bit elements; convert them to int32, int64 or float32",
                  given.bits);
}

Context& contextNamed(const std::string& engine) { return Engine::Global().getRegisteredContext(engine); }

/// DLPack has CUDA's numbers for the GPUs, but a rank counts them from its own.
struct Gpus {
  int count = contextNamed("cuda").deviceCount();
  int first = Ranks::world().localRank() % count;

  int numberOf(const std::string& engine) const {
    return (first + (engine == "cuda" ? 0 : std::stoi(engine.substr(engine.find(':') + 1)))) % count;
  }
  std::string engineOf(int number) const {
    return fmt::format("cuda:{}", number < first ? number + count - first : number - first);
  }
};

struct Imported {
  nb::ndarray<nb::ro> array;
  bool isWritable = false;

  Imported(nb::handle source, bool wantsToWrite) {
    nb::ndarray<> writable;
    isWritable = wantsToWrite && nb::try_cast(source, writable, false);
    if (isWritable) {
      array = nb::ndarray<nb::ro>(writable);
    } else if (!nb::try_cast(source, array, false)) {
      throw KindError("this {} cannot be shared; it must hold numbers, in the processor's byte order",
                      nb::inst_name(source).c_str());
    }
  }

  bool isOnHost() const {
    return array.device_type() == host || array.device_type() == nb::device::cuda_host::value;
  }

  /// The array's destructor takes the GIL for itself.
  ArrayPointer memory() const {
    const auto memory = std::make_shared<HostArray>(TensorType{ownType(array.dtype())});
    for (size_t axis = 0; axis < array.ndim(); ++axis) {
      memory->type.shape.push_back(static_cast<int64_t>(array.shape(axis)));
      memory->strides.push_back(array.stride(axis));
    }
    memory->data = {std::make_shared<nb::ndarray<nb::ro>>(array),
                    static_cast<std::byte*>(const_cast<void*>(array.data()))};  // NOLINT(*-const-cast)
    return memory;
  }
};

Tensor wrapOnGpu(nb::handle source, const Imported& first) {
  if (first.array.device_type() != cuda)
    throw KindError("memory on DLPack's device type {} cannot be shared; move it to the CPU",
                    first.array.device_type());
  Context& context = contextNamed(Gpus().engineOf(first.array.device_id()));
  if (!nb::hasattr(source, "__dlpack__"))
    throw KindError("a capsule of GPU memory does not say when that is ready; give the array itself");
  // Asked with our stream, the owner makes that wait for the work that it has queued.
  const auto stream = reinterpret_cast<uintptr_t>(Queue::of(context)->stream->native());
  const nb::object capsule = source.attr("__dlpack__")("stream"_a = stream);
  return Imported(capsule, false).memory()->wrapOn(context.name);
}

template <class Framework, class Owner>
nb::object exported(void* data, const TensorType& type, const Dims& strides, Owner owner,
                    std::pair<int, int> device = {host, 0}) {
  const nb::capsule capsule(new Owner(std::move(owner)),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
  std::array<size_t, Dims::maxRank> shape{};
  std::ranges::copy(type.shape, shape.begin());
  return nb::cast(nb::ndarray<Framework>(data, type.shape.size(), shape.data(), capsule, strides.begin(),
                                         dlpackType(type.dtype), device.first, device.second));
}

/// Nothing for an engine whose memory other libraries cannot use.
std::optional<std::pair<int, int>> deviceOf(const Tensor& x) {
  const std::string& engine = x.engine();
  if (contextNamed(engine).isHost()) return std::pair(host, 0);
  if (engine != "cuda" && !engine.starts_with("cuda:")) return std::nullopt;
  return std::pair(cuda, Gpus().numberOf(engine));
}

}  // namespace

Value borrowArray(nb::handle source) {
  const Imported imported(source, false);
  return imported.isOnHost() ? Value(imported.memory()) : Value(wrapOnGpu(source, imported));
}

Tensor fromDlpack(nb::handle source) {
  const Imported imported(source, true);
  if (!imported.isOnHost()) {
    const Tensor x = wrapOnGpu(source, imported);
    return imported.isWritable ? x : copy(x);
  }
  const ArrayPointer memory = imported.memory();
  return (imported.isWritable ? memory : HostArray::owning(memory->copy()))->wrapOn("cpu");
}

nb::object toNumpy(const ArrayPointer& array) {
  return exported<nb::numpy>(array->data.get(), array->type, array->strides, array);
}

nb::object toNumpy(Tensor x) {
  {
    const WithoutGil released;
    x = x.detach();
    x = cast(x, x.dtype() == DType::bf16 ? DType::f32 : arithmeticType(x.dtype()));
    if (!contextNamed(x.engine()).isHost()) x = x.on("cpu");
  }
  return exported<nb::numpy>(x.data(), x.type(), x.strides(), x);
}

nb::tuple dlpackDevice(const Tensor& x) {
  const auto [type, number] = deviceOf(x).value_or(std::pair(host, 0));
  return nb::make_tuple(type, number);
}

nb::object toDlpack(Tensor x, nb::handle /*stream*/, nb::handle maxVersion, nb::handle device,
                    nb::handle copies) {
  const bool wantsHost = !device.is_none() && device.equal(nb::make_tuple(host, 0));
  if (!device.is_none() && !wantsHost && !device.equal(dlpackDevice(x)))
    throw nb::buffer_error("the tensor is on another device; move it with on()");
  const bool moves = !deviceOf(x) || (wantsHost && deviceOf(x)->first != host);
  // PyTorch ends the process if it is given a negative stride.
  const bool isReversed = std::ranges::any_of(x.strides(), [](int64_t stride) { return stride < 0; });
  if ((moves || isReversed) && copies.is(Py_False))
    throw nb::buffer_error(moves ? "the memory of this engine cannot be shared there"
                                 : "a reversed view cannot be shared");
  const bool mustCopy = copies.is(Py_True);
  {
    const WithoutGil released;
    x = x.detach();
    if (moves) {
      x = x.on("cpu");
    } else if (isReversed) {
      x = contiguous(x);
    } else if (mustCopy) {
      x = copy(x);
    }
    synchronize(x.engine());  // So the values are ready on any stream.
  }
  return exported<nb::array_api>(x.data(), x.type(), x.strides(), x, *deviceOf(x))
      .attr("__dlpack__")("max_version"_a = maxVersion);
}

}  // namespace trestle::bindings
