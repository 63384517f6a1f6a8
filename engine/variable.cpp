#include "engine/variable.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "engine/engine.h"
#include "graph/error.h"

namespace trestle {

Variable::Variable(std::string name, const TensorType& type, Initializer initializer)
    : name(std::move(name)),
      type(type),
      site(SiteScope::current()),
      context(Engine::Global().getRegisteredContext(site->engine)),
      initializer_(std::move(initializer)) {
  type.bytes();  // Throws if the size would overflow.
}

Tensor Variable::tensor() {
  if (auto node = node_.lock()) return {node, 0};
  const SiteScope scope(site);
  auto node = std::make_shared<Node>(nullptr, Tensors{}, Attrs{}, std::vector{type});
  node->variable = shared_from_this();
  node_ = node;
  return {node, 0};
}

void Variable::borrow(std::shared_ptr<const std::byte> values) {
  strides = denseStrides(type.shape);
  borrowed_ = std::move(values);
  const auto found =
      static_cast<int64_t>(std::gcd(reinterpret_cast<uintptr_t>(borrowed_.get()), bufferAlignment));
  if (context.isHost() && found >= byteSize(type.dtype, 1)) alignment = found;
}

void Variable::setStored(std::shared_ptr<const StoredWeight> stored, Initializer initializer) {
  if (strides) throw Error("{} is in use already, and cannot be stored", name);
  ++version;
  staged_ = {};
  stored_ = std::move(stored);
  initializer_ = std::move(initializer);
}

std::byte* Variable::address(Stream& stream) {
  if (borrowed_ && memory_.data() == nullptr) {
    if (context.isHost() && reinterpret_cast<uintptr_t>(borrowed_.get()) % alignment == 0)
      return const_cast<std::byte*>(borrowed_.get());  // NOLINT(*-const-cast): no plan updates it.
    memory_ = Memory(context, type.bytes(), name);
    stream.upload(memory_.data(), borrowed_.get(), type.bytes());
  }
  if (memory_.data() != nullptr) return memory_.data();
  const bool hasValues = type.bytes() > 0 && (initializer_ || staged_.data() != nullptr);
  const bool keepsStaged = hasValues && context.isHost() && isRowMajor();
  Memory memory = keepsStaged ? Memory() : Memory(context, type.bytes(), name);
  if (hasValues && initializer_) read(stream, stage());
  initializer_ = nullptr;
  Memory staged = std::exchange(staged_, {});
  ++version;
  stored_ = nullptr;
  if (keepsStaged) {
    memory_ = std::move(staged);
    return memory_.data();
  }
  memory_ = std::move(memory);
  hasValues ? write(stream, staged.data()) : clear(stream);
  return memory_.data();
}

bool Variable::isRowMajor() const {
  return !strides || sameLayout(type.shape, *strides, denseStrides(type.shape));
}

std::byte* Variable::stage() {
  if (staged_.data() == nullptr)
    staged_ =
        Memory(context.isHost() ? context : Engine::Global().getRegisteredContext("cpu"), type.bytes(), name);
  return staged_.data();
}

void Variable::read(Stream& stream, std::byte* values) {
  if (type.bytes() == 0) return;
  if (borrowed_) {
    std::memcpy(values, borrowed_.get(), type.bytes());
  } else if (memory_.data() != nullptr && isRowMajor()) {
    stream.download(values, memory_.data(), type.bytes());
  } else if (memory_.data() != nullptr) {
    std::vector<std::byte> stored(type.bytes());
    stream.download(stored.data(), memory_.data(), type.bytes());
    copyStrided(type.shape, type.dtype, values, denseStrides(type.shape), type.dtype, stored.data(),
                *strides);
  } else if (staged_.data() != nullptr && !initializer_) {
    std::memcpy(values, staged_.data(), type.bytes());
  } else {
    std::memset(values, 0, type.bytes());
    if (initializer_) initializer_(values);
  }
}

void Variable::write(Stream& stream, const std::byte* values) {
  if (type.bytes() == 0) return;
  ++version;
  if (memory_.data() == nullptr) {
    std::memcpy(stage(), values, type.bytes());
    initializer_ = nullptr;
  } else if (isRowMajor()) {
    stream.upload(memory_.data(), values, type.bytes());
  } else {
    std::vector<std::byte> stored(type.bytes());
    copyStrided(type.shape, type.dtype, stored.data(), *strides, type.dtype, values,
                denseStrides(type.shape));
    stream.upload(memory_.data(), stored.data(), type.bytes());
  }
  stored_ = nullptr;
}

void Variable::clear(Stream& stream) {
  ++version;
  stored_ = nullptr;
  initializer_ = nullptr;
  staged_ = {};
  if (memory_.data() == nullptr) return;
  // A piece at a time: for a large model, touching new pages of the host is most of the start.
  constexpr int64_t piece = int64_t{4} << 20;
  const std::vector<std::byte> zeros(std::min(type.bytes(), piece));
  for (int64_t done = 0; done < type.bytes(); done += piece)
    stream.upload(memory_.data() + done, zeros.data(), std::min(type.bytes() - done, piece));
}

}  // namespace trestle
