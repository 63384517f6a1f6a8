#include "formats/gguf.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ostream>

#include "formats/byte_reader.h"
#include "formats/description.h"
#include "formats/utf8.h"

namespace trestle {
namespace {

constexpr std::string_view magic = "GGUF";
constexpr int64_t defaultAlignment = 32;
constexpr size_t largestHeader = size_t{256} << 20;
const std::string cutShort =
    fmt::format("its header is cut short, damaged, or over the limit of {} MiB", largestHeader >> 20);
constexpr uint64_t mostEntries = 1 << 17;
constexpr uint64_t mostNumbers = uint64_t{1} << 48;
constexpr uint32_t mostAxes = 4;

constexpr auto types = std::to_array<GgufType>({{"F32", 0, 0, DType::f32},
                                                {"F16", 1, 1, DType::f16},
                                                {"BF16", 30, 32, DType::bf16},
                                                {"Q4_0", 2, 2, DType::u8, Quantization::q4_0},
                                                {"Q4_1", 3, 3, DType::u8, Quantization::q4_1},
                                                {"Q5_0", 6, 8, DType::u8, Quantization::q5_0},
                                                {"Q8_0", 8, 7, DType::u8, Quantization::q8_0},
                                                {"Q4_K", 12, 14, DType::u8, Quantization::q4_k},
                                                {"Q6_K", 14, 18, DType::u8, Quantization::q6_k}});

constexpr auto otherTypes = std::to_array<std::pair<uint32_t, std::string_view>>(
    {{7, "Q5_1"},    {9, "Q8_1"},     {10, "Q2_K"},   {11, "Q3_K"},    {13, "Q5_K"},
     {15, "Q8_K"},   {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"},
     {20, "IQ4_NL"}, {21, "IQ3_S"},   {22, "IQ2_S"},  {23, "IQ4_XS"},  {24, "I8"},
     {25, "I16"},    {26, "I32"},     {27, "I64"},    {28, "F64"},     {29, "IQ1_M"},
     {34, "TQ1_0"},  {35, "TQ2_0"},   {39, "MXFP4"},  {40, "NVFP4"},   {41, "Q1_0"}});

/// Of a setting, by the file's numbers.
enum class Kind : uint8_t { u8, i8, u16, i16, u32, i32, f32, flag, text, list, u64, i64, f64 };
/// By Kind; 0 where it varies.
constexpr std::array<size_t, 13> kindBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

std::string typeNames() {
  std::vector<std::string> names;
  for (const GgufType& type : types) names.emplace_back(type.name);
  return join(names);
}

class Reader : public ByteReader {
 public:
  explicit Reader(std::string_view bytes) : ByteReader(bytes, 0, cutShort) {}

  const char* position() const { return rest().data(); }

  std::string_view text() { return take(number<uint64_t>()); }

  std::string_view name() {
    const std::string_view found = text();
    if (found.empty() || found.size() > UINT16_MAX || validUtf8Start(found).size() != found.size())
      throw InputError("its header is damaged: a name is empty, too long, or not UTF-8");
    return found;
  }

  Kind kind() {
    const auto code = number<uint32_t>();
    if (code >= kindBytes.size()) throw InputError("its header is damaged: no value has the type {}", code);
    return static_cast<Kind>(code);
  }

  std::optional<int64_t> integer(Kind kind) {
    switch (kind) {
      case Kind::u8: return number<uint8_t>();
      case Kind::i8: return number<int8_t>();
      case Kind::u16: return number<uint16_t>();
      case Kind::i16: return number<int16_t>();
      case Kind::u32: return number<uint32_t>();
      case Kind::i32: return number<int32_t>();
      case Kind::u64: return std::min<uint64_t>(number<uint64_t>(), INT64_MAX);
      case Kind::i64: return number<int64_t>();
      default: return std::nullopt;
    }
  }

  /// A number of any kind, in decimal. Empty for anything else.
  std::string decimal(Kind kind) {
    if (kind == Kind::f32) return fmt::format("{}", number<float>());
    if (kind == Kind::f64) return fmt::format("{}", number<double>());
    const std::optional<int64_t> value = integer(kind);
    return value ? std::to_string(*value) : "";
  }

  void skip(Kind skipped, uint64_t count = 1, int depth = 0) {
    if (const size_t each = kindBytes.at(static_cast<size_t>(skipped)); each > 0) {
      take(count, each);
      return;
    }
    if (depth > 8) throw InputError("its header is damaged: lists lie more than 8 deep");
    for (uint64_t i = 0; i < count; ++i) {
      if (skipped == Kind::text) {
        text();
      } else {
        const Kind inner = kind();
        skip(inner, number<uint64_t>(), depth + 1);
      }
    }
  }
};

void readVersion(Reader& header, std::string_view file) {
  if (!file.starts_with(magic)) throw InputError("it is not a GGUF file: it does not start with {}", magic);
  header.take(magic.size());
  const auto version = header.number<uint32_t>();
  if (version != 0 && (version & 0xffffffU) == 0) throw InputError("big-endian files are not supported");
  if (version != 2 && version != 3)
    throw InputError("it is GGUF version {}; only 2 and 3 are supported", version);
}

struct Entry {
  std::string_view name;
  Dims shape;
  const GgufType* type = nullptr;
  uint64_t offset = 0;
};

const GgufType& typeOf(std::string_view tensor, uint32_t code) {
  const auto* type = std::ranges::find(types, code, &GgufType::code);
  if (type != types.end()) return *type;
  const auto* other = std::ranges::find(otherTypes, code, &std::pair<uint32_t, std::string_view>::first);
  throw InputError("the tensor {:.200} is {}; the supported types are {}", tensor,
                   other != otherTypes.end() ? std::string(other->second) : fmt::format("of type {}", code),
                   typeNames());
}

Entry readEntry(Reader& header) {
  Entry entry{header.name()};
  const auto rank = header.number<uint32_t>();
  if (rank < 1 || rank > mostAxes)
    throw InputError("the tensor {:.200} has {} axes, not 1 to {}", entry.name, rank, mostAxes);
  entry.shape = Dims::filled(static_cast<int>(rank), 1);
  uint64_t count = 1;
  for (int axis = entry.shape.size() - 1; axis >= 0; --axis) {
    const auto size = header.number<uint64_t>();
    if (size == 0 || size > mostNumbers / count)
      throw InputError("the tensor {:.200} cannot have an axis of {}", entry.name, size);
    count *= size;
    entry.shape = entry.shape.with(axis, static_cast<int64_t>(size));
  }
  entry.type = &typeOf(entry.name, header.number<uint32_t>());
  if (const int64_t block = info(entry.type->quantization).elements; entry.shape[-1] % block != 0)
    throw InputError("the tensor {:.200} has rows of {}, which {} blocks of {} do not fill", entry.name,
                     entry.shape[-1], entry.type->name, block);
  entry.offset = header.number<uint64_t>();
  return entry;
}

template <class T>
void append(std::string& out, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else {
    append(out, uint64_t{value.size()});
    for (const auto& entry : value) append(out, entry);
  }
}

}  // namespace

int64_t GgufType::bytes(int64_t count) const {
  const BlockInfo& block = info(quantization);
  return byteSize(dtype, count / block.elements * block.bytes);
}

const GgufType& ggufType(std::string_view name) {
  for (const GgufType& type : types) {
    if (toLower(type.name) == toLower(name)) return type;
  }
  throw InputError("'{}' is not a supported type; those are {}", name, typeNames());
}

const GgufType& ggufType(DType dtype, Quantization quantization) {
  for (const GgufType& type : types) {
    if (type.dtype == dtype && type.quantization == quantization) return type;
  }
  throw Error("GGUF has no type for {}", toString(dtype));
}

GgufFile::GgufFile(std::shared_ptr<const MappedFile> file) : file_(std::move(file)) {
  const std::string_view whole = file_->text();
  Reader header(whole.substr(0, largestHeader));
  readVersion(header, whole);
  const auto tensorCount = header.number<uint64_t>();
  const auto keyCount = header.number<uint64_t>();
  if (std::max(tensorCount, keyCount) > mostEntries)
    throw InputError("it lists {} tensors and {} keys; the limit is {} of each", tensorCount, keyCount,
                     mostEntries);
  for (uint64_t i = 0; i < keyCount; ++i) {
    const std::string_view key = header.name();
    const char* const start = header.position();
    header.skip(header.kind());
    if (!values_.emplace(key, std::string_view(start, header.position())).second)
      throw InputError("it has the key {:.200} twice", key);
  }
  const int64_t alignment = integer("general.alignment", 1, INT32_MAX, defaultAlignment);
  if (alignment % 8 != 0) throw error("general.alignment", "expected a multiple of 8");

  std::vector<Entry> entries;
  while (entries.size() < tensorCount) entries.push_back(readEntry(header));
  std::ranges::stable_sort(entries, {}, &Entry::offset);
  const std::span<const std::byte> data = file_->bytes().subspan(
      std::min(roundUp(header.position() - whole.data(), alignment), std::ssize(whole)));
  uint64_t end = 0;
  for (const auto& [name, shape, type, offset] : entries) {
    const uint64_t size = type->bytes(shape.count());
    if (offset > data.size() || size > data.size() - offset)
      throw InputError("it is cut short: the tensor {:.200} goes past its end", name);
    if (offset % alignment != 0 || offset < end)
      throw InputError("the tensor {:.200} overlaps another, or is not aligned to {} bytes", name, alignment);
    end = offset + size;
    const StoredTensor tensor{&elementFormat(type->dtype), shape, data.subspan(offset, size), file_,
                              type->quantization};
    if (!tensors_.emplace(name, tensor).second) throw InputError("it has the tensor {:.200} twice", name);
  }
}

InputError GgufFile::error(const std::string& key, std::string_view problem) const {
  if (!has(key)) return InputError("{} is missing; {}", key, problem);
  Reader value(values_.at(key));
  const Kind kind = value.kind();
  std::string shown = value.decimal(kind);
  if (kind == Kind::text) shown = fmt::format("\"{:.80}\"", validUtf8Start(value.text()));
  if (kind == Kind::flag) shown = value.number<uint8_t>() != 0 ? "true" : "false";
  return InputError("{}{}{}: {}", key, shown.empty() ? "" : " = ", shown, problem);
}

int64_t GgufFile::integer(const std::string& key, int64_t least, int64_t most,
                          std::optional<int64_t> fallback) const {
  if (has(key)) {
    Reader value(values_.at(key));
    const std::optional<int64_t> found = value.integer(value.kind());
    if (found && *found >= least && *found <= most) return *found;
  } else if (fallback) {
    return *fallback;
  }
  throw error(key, fmt::format("expected a whole number from {} to {}", least, most));
}

double GgufFile::positive(const std::string& key, std::optional<double> fallback) const {
  if (has(key)) {
    Reader value(values_.at(key));
    const std::string decimal = value.decimal(value.kind());
    double found = 0;
    std::from_chars(decimal.data(), decimal.data() + decimal.size(), found);
    if (found > 0 && std::isfinite(found)) return found;
  } else if (fallback) {
    return *fallback;
  }
  throw error(key, "expected a number above 0");
}

bool GgufFile::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  Reader value(values_.at(key));
  if (value.kind() != Kind::flag) throw error(key, "expected true or false");
  return value.number<uint8_t>() != 0;
}

std::string_view GgufFile::text(const std::string& key, std::optional<std::string_view> fallback) const {
  if (has(key)) {
    if (Reader value(values_.at(key)); value.kind() == Kind::text) {
      if (const std::string_view found = value.text(); validUtf8Start(found).size() == found.size())
        return found;
    }
  } else if (fallback) {
    return *fallback;
  }
  throw error(key, "expected a string of UTF-8");
}

std::vector<std::string_view> GgufFile::texts(const std::string& key, int64_t mostEntries) const {
  Reader value(has(key) ? values_.at(key) : "");
  if (!has(key) || value.kind() != Kind::list || value.kind() != Kind::text)
    throw error(key, "expected a list of strings");
  const auto count = value.number<int64_t>();
  if (count > mostEntries)
    throw error(key, fmt::format("it has {} entries; at most {} fit", count, mostEntries));
  std::vector<std::string_view> found(count);
  for (std::string_view& entry : found) {
    entry = value.text();
    if (validUtf8Start(entry).size() != entry.size())
      throw error(key, fmt::format("entry {} is not UTF-8", &entry - found.data()));
  }
  return found;
}

std::vector<int64_t> GgufFile::integers(const std::string& key, int64_t entries) const {
  const auto unfit = [&] { return error(key, fmt::format("expected a list of {} whole numbers", entries)); };
  Reader value(has(key) ? values_.at(key) : "");
  if (!has(key) || value.kind() != Kind::list) throw unfit();
  const Kind kind = value.kind();
  if (value.number<int64_t>() != entries) throw unfit();
  std::vector<int64_t> found(entries);
  for (int64_t& entry : found) {
    const std::optional<int64_t> next = value.integer(kind);
    if (!next) throw unfit();
    entry = *next;
  }
  return found;
}

void GgufWriter::set(std::string_view key, const Value& value) {
  // In the order of Value's alternatives. The last two are lists.
  constexpr std::array kinds{Kind::u32, Kind::f32, Kind::flag, Kind::text, Kind::text, Kind::i32};
  ++keyCount_;
  append(values_, key);
  if (value.index() >= kinds.size() - 2) append(values_, static_cast<uint32_t>(Kind::list));
  append(values_, static_cast<uint32_t>(kinds.at(value.index())));
  std::visit([&](const auto& held) { append(values_, held); }, value);
}

void GgufWriter::add(std::string_view name, const Dims& shape, const GgufType& type, Source source) {
  append(entries_, name);
  append(entries_, static_cast<uint32_t>(shape.size()));
  for (int axis = shape.size() - 1; axis >= 0; --axis) append(entries_, shape[axis]);
  append(entries_, type.code);
  append(entries_, offset_);
  sources_.emplace_back(type.bytes(shape.count()), std::move(source));
  offset_ += roundUp(sources_.back().first, defaultAlignment);
}

void GgufWriter::write(const std::filesystem::path& path) const {
  std::string header(magic);
  append(header, uint32_t{3});
  append(header, uint64_t{sources_.size()});
  append(header, keyCount_);
  header += values_ + entries_;
  header.resize(roundUp(std::ssize(header), defaultAlignment));
  writeAtomically(path, [&](std::ostream& out) {
    out << header;
    for (const auto& [size, source] : sources_) {
      if (!out) return;
      const std::vector<std::byte> bytes = source();
      if (std::ssize(bytes) != size) throw Error("a tensor has {} bytes, not {}", bytes.size(), size);
      writeBytes(out, bytes);
      out << std::string(roundUp(size, defaultAlignment) - size, '\0');
    }
  });
}

}  // namespace trestle
