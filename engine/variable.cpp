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
  if (memory_.data() == nullptr) {
    Memory memory(context, type.bytes(), name);
    // Zeros go a piece at a time: for a large model, touching new pages of the host is most of the start.
    constexpr int64_t piece = int64_t{4} << 20;
    std::vector<std::byte> values(initializer_ ? type.bytes() : std::min(type.bytes(), piece));
    if (initializer_ && !values.empty()) initializer_(values.data());
    memory_ = std::move(memory);
    if (std::exchange(initializer_, nullptr)) {
      write(stream, values.data());
    } else if (!values.empty()) {
      ++version;
      for (int64_t done = 0; done < type.bytes(); done += piece)
        stream.upload(memory_.data() + done, values.data(), std::min(type.bytes() - done, piece));
    }
  }
  return memory_.data();
}

void Variable::read(Stream& stream, std::byte* values) {
  if (type.bytes() == 0) return;
  if (borrowed_) {
    std::memcpy(values, borrowed_.get(), type.bytes());
    return;
  }
  if (memory_.data() == nullptr) {
    std::memset(values, 0, type.bytes());
    if (initializer_) initializer_(values);
    return;
  }
  const Dims dense = denseStrides(type.shape);
  std::vector<std::byte> stored(type.bytes());
  stream.download(stored.data(), memory_.data(), type.bytes());
  copyStrided(type.shape, type.dtype, values, dense, type.dtype, stored.data(), strides.value_or(dense));
}

void Variable::write(Stream& stream, const std::byte* values) {
  if (type.bytes() == 0) return;
  ++version;
  stored_ = nullptr;
  if (memory_.data() == nullptr) {
    initializer_ = [held = std::vector(values, values + type.bytes())](std::byte* to) {
      std::ranges::copy(held, to);
    };
    return;
  }
  const Dims dense = denseStrides(type.shape);
  if (sameLayout(type.shape, strides.value_or(dense), dense)) {
    stream.upload(memory_.data(), values, type.bytes());
    return;
  }
  std::vector<std::byte> stored(type.bytes());
  copyStrided(type.shape, type.dtype, stored.data(), strides.value_or(dense), type.dtype, values, dense);
  stream.upload(memory_.data(), stored.data(), type.bytes());
}

}  // namespace trestle
