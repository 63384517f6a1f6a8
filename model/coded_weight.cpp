#include "model/coded_weight.h"

#include <cstring>

#include "engine/variable.h"
#include "graph/error.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

int64_t packedBytes(const CodedWeight& weight) {
  return ((weight.shape.count() * weight.coding.format->bits) + 7) / 8;
}

bool hasZeros(const CodedWeight& weight) { return weight.coding.format->nearest == nullptr; }

std::shared_ptr<const std::byte> shared(Array values) {
  const auto owner = std::make_shared<const Array>(std::move(values));
  return {owner, owner->bytes().data()};
}

Tensor borrowed(const TensorType& type, std::shared_ptr<const std::byte> values) {
  const auto variable = std::make_shared<Variable>("a quantised weight", type);
  variable->borrow(std::move(values));
  return variable->tensor();
}

Array pack(const Array& codes, const CodeFormat& format) {
  std::array<uint8_t, 256> patterns{};
  for (size_t i = format.levels.size(); i-- > 0;) patterns[static_cast<uint8_t>(format.levels[i])] = i;
  Array packed(DType::u8, {((codes.count() * format.bits) + 7) / 8});
  const std::span<uint8_t> bytes = packed.values<uint8_t>();
  for (int64_t bit = 0; const std::byte code : codes.bytes()) {
    bytes[bit / 8] |= patterns[static_cast<uint8_t>(code)] << (bit % 8);
    bit += format.bits;
  }
  return packed;
}

CodedWeight read(const std::map<std::string, StoredTensor>& tensors, const std::string& name,
                 const CodeFormat& format) {
  const auto find = [&](std::string_view part, DType dtype) -> const StoredTensor& {
    const auto found = tensors.find(fmt::format("{}:{}", name, part));
    if (found == tensors.end() || found->second.format != &elementFormat(dtype))
      throw InputError("it needs a tensor {}:{} of {}", name, part, toString(dtype));
    return found->second;
  };
  const auto column = [&](std::string_view part, DType dtype) {
    const StoredTensor& tensor = find(part, dtype);
    return decodeElements(tensor.bytes, *tensor.format, {tensor.shape.count(), 1});
  };
  const StoredTensor& codes = find(format.name, DType::u8);
  const std::vector<int64_t> layout = column("layout", DType::i64).toVector<int64_t>();
  if (layout.size() != 5 || std::ranges::min(layout) < 0 || layout[4] > 3)
    throw InputError("its layout must be four sizes and an axis");
  CodedWeight weight{.coding = {&format, static_cast<int>(layout[4])},
                     .shape = {layout[0], layout[1], layout[2], layout[3]},
                     .packed = {codes.file, codes.bytes.data()},
                     .scales = column("scales", DType::f32)};
  weight.zeros = hasZeros(weight) ? column("zeros", DType::u8).to(DType::f32) : Array(DType::f32, {});
  const int64_t groups = weight.coding.groups = weight.scales.count();
  if (std::ssize(codes.bytes) != packedBytes(weight) || codes.bytes.empty() || groups == 0 ||
      weight.shape.count() % groups != 0 || (hasZeros(weight) && weight.zeros.count() != groups)) {
    throw InputError("{} bytes of {} in {} groups do not make {}", codes.bytes.size(), format.name, groups,
                     toColonString(weight.shape));
  }
  if (!std::ranges::all_of(weight.scales.values<float>(), [](float x) { return x > 0 && std::isfinite(x); }))
    throw InputError("its scales must be positive");
  return weight;
}

}  // namespace

CodedWeight CodedWeight::encode(const Array& values, const Coding& coding) {
  const SiteScope host(Site{});
  const Tensor weight = placeholder(values.type());
  const auto [codes, grid] = encodeWeight(weight, coding);
  std::vector<Array> found = evaluate({codes, grid.scale, grid.zero}, {{weight, values}});
  return {coding, values.shape(), shared(coding.format->bits < 8 ? pack(found[0], *coding.format) : found[0]),
          std::move(found[1]), std::move(found[2])};
}

Coded CodedWeight::variables() const {
  const CodeFormat& format = *coding.format;
  const TensorType type{format.dtype, {coding.groups, shape.count() / coding.groups}};
  const auto unpack = [&format, packed = packed, count = shape.count()](std::byte* codes) {
    for (int64_t i = 0, bit = 0; i < count; ++i, bit += format.bits) {
      const auto byte = static_cast<size_t>(packed.get()[bit / 8]);
      codes[i] = static_cast<std::byte>(format.levels[(byte >> (bit % 8)) & (format.levels.size() - 1)]);
    }
  };
  return {format.bits < 8 ? std::make_shared<Variable>("a quantised weight", type, unpack)->tensor()
                          : borrowed(type, packed),
          {borrowed(scales.type(), shared(scales)), borrowed(zeros.type(), shared(zeros))}};
}

Array CodedWeight::values() const {
  const SiteScope host(Site{});
  return std::move(evaluate({decodeWeight(variables(), coding.axis, shape)})[0]);
}

int64_t CodedWeight::bytes() const {
  return packedBytes(*this) + scales.type().bytes() + (hasZeros(*this) ? coding.groups : 0);
}

void CodedWeight::addTo(TensorFile& file, const std::string& name) const {
  const auto add = [&](std::string_view part, Array values) {
    values.reshape({values.count()});
    file.tensors.push_back({fmt::format("{}:{}", name, part), std::move(values)});
  };
  const int64_t size = packedBytes(*this);
  add(coding.format->name, {{DType::u8, {size}}, std::vector(packed.get(), packed.get() + size)});
  add("layout", {{5}, std::vector<int64_t>{shape[0], shape[1], shape[2], shape[3], coding.axis}});
  add("scales", scales);
  if (hasZeros(*this)) add("zeros", zeros.to(DType::u8));
}

std::map<std::string, CodedWeight> findCodedWeights(const std::map<std::string, StoredTensor>& tensors) {
  std::map<std::string, CodedWeight> weights;
  for (const auto& entry : tensors) {
    const size_t colon = entry.first.rfind(':');
    const CodeFormat* format = findCodeFormat(entry.first.substr(colon + 1));
    if (format == nullptr || std::ranges::count(entry.first, ':') != 2) continue;
    const std::string name = entry.first.substr(0, colon);
    try {
      weights.emplace(name, read(tensors, name, *format));
    } catch (const InputError& problem) {
      throw InputError("the quantised weight {} is damaged: {}", name, problem.what());
    }
  }
  return weights;
}

}  // namespace trestle
