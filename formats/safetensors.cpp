#include "formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <ostream>

#include "formats/elements.h"
#include "formats/file.h"
#include "formats/json_limits.h"
#include "formats/mapped_safetensors.h"

namespace trestle {
namespace {

using nlohmann::json;

constexpr uint64_t headerLimit = 100'000'000;  // The format's own.
constexpr const char* metadataKey = "__metadata__";

struct Entry {
  std::string name;
  const ElementFormat* format;
  Dims shape;
  Dims offsets;  ///< Begin and end, counted from the end of the header.
};

Dims parseSizes(const json& list) {
  if (!list.is_array()) throw InputError("expected a list of sizes, not a JSON {}", list.type_name());
  Dims sizes;
  for (const json& size : list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > INT64_MAX) {
      throw InputError("sizes and offsets must be whole numbers from 0 to 2^63");
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Entry parseEntry(const std::string& name, const json& fields) {
  const auto type = fields.at("dtype").get<std::string>();
  const auto format = std::ranges::find(elementFormats(), type, &ElementFormat::safetensors);
  if (format == elementFormats().end())
    throw InputError("'{}' has the unsupported element type {}", name, type);
  Entry entry{name, &*format, parseSizes(fields.at("shape")), parseSizes(fields.at("data_offsets"))};
  if (entry.offsets.size() != 2 ||
      entry.offsets[1] - entry.offsets[0] != entry.shape.count() * format->bytes) {
    throw InputError("the offsets {} of '{}' do not fit its shape, {}{}", toString(entry.offsets), name, type,
                     toString(entry.shape));
  }
  return entry;
}

/// The sorted entries must cover the data exactly.
void checkCoverage(const std::vector<Entry>& entries, int64_t size) {
  int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.offsets[0] != end) {
      throw InputError("the data of '{}' {}", entry.name,
                       entry.offsets[0] < end ? "overlaps another tensor's" : "comes after a gap");
    }
    end = entry.offsets[1];
  }
  if (end != size) {
    throw InputError("the tensors need {} bytes, but there are {}{}", end, size,
                     end > size ? "; the file is cut short" : "");
  }
}

struct Contents {
  Metadata metadata;
  /// In the order of their data.
  std::vector<std::pair<std::string, StoredTensor>> tensors;
};

Contents parseFile(const std::shared_ptr<const MappedFile>& mapped) {
  const std::string_view text = mapped->text();
  uint64_t length = 0;
  if (text.size() <= sizeof length || text[sizeof length] != '{') throw InputError("not a safetensors file");
  std::memcpy(&length, text.data(), sizeof length);
  if (length > headerLimit)
    throw InputError("the header claims {} bytes; the limit is {}", length, headerLimit);
  if (length > text.size() - sizeof length) throw InputError("the file is cut short within its header");

  Contents file;
  std::vector<Entry> entries;
  try {
    const json header = json::parse(withinJsonLimits(text.substr(sizeof length, length)));
    for (const auto& [name, fields] : header.get_ref<const json::object_t&>()) {
      if (name != metadataKey) {
        entries.push_back(parseEntry(name, fields));
      } else if (!fields.is_null()) {
        fields.get_to(file.metadata);
      }
    }
  } catch (const json::exception& problem) {
    throw InputError("the header is damaged: {}", problem.what());
  }

  const std::span<const std::byte> data = mapped->bytes().subspan(sizeof length + length);
  std::ranges::stable_sort(entries, {},
                           [](const Entry& entry) { return std::pair(entry.offsets[0], entry.offsets[1]); });
  checkCoverage(entries, std::ssize(data));
  for (const Entry& entry : entries) {
    const auto bytes = data.subspan(entry.offsets[0], entry.offsets[1] - entry.offsets[0]);
    file.tensors.emplace_back(entry.name, StoredTensor{entry.format, entry.shape, bytes, mapped});
  }
  return file;
}

Contents contentsOf(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  return namingFile(path, [&] { return parseFile(file); });
}

}  // namespace

TensorFile readSafetensors(const std::filesystem::path& path) {
  Contents contents = contentsOf(path);
  TensorFile file{.metadata = std::move(contents.metadata)};
  namingFile(path, [&] {
    for (const auto& [name, tensor] : contents.tensors) file.tensors.push_back({name, tensor.decode()});
  });
  return file;
}

Metadata readSafetensorsMetadata(const std::filesystem::path& path) { return contentsOf(path).metadata; }

std::map<std::string, StoredTensor> mapSafetensors(const std::filesystem::path& path, Metadata* metadata) {
  Contents contents = contentsOf(path);
  if (metadata != nullptr) *metadata = std::move(contents.metadata);
  return {contents.tensors.begin(), contents.tensors.end()};
}

void writeSafetensors(const std::filesystem::path& path, const TensorFile& file) {
  std::multimap<int, const NamedArray*, std::greater<>> byWidth;
  for (const NamedArray& tensor : file.tensors)
    byWidth.emplace(elementFormat(tensor.array.dtype()).bytes, &tensor);

  json header = json::object();
  if (!file.metadata.empty()) header[metadataKey] = file.metadata;
  size_t offset = 0;
  for (const auto& [width, tensor] : byWidth) {
    const auto& [name, array] = *tensor;
    if (name == metadataKey || header.contains(name)) {
      throw InputError("{}: the tensor name '{}' is already in use", path.string(), name);
    }
    header[name] = {{"dtype", elementFormat(array.dtype()).safetensors},
                    {"shape", std::vector(array.shape().begin(), array.shape().end())},
                    {"data_offsets", {offset, offset + array.bytes().size()}}};
    offset += array.bytes().size();
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  if (length > headerLimit)
    throw InputError("{}: the header would pass {} bytes", path.string(), headerLimit);

  writeAtomically(path, [&](std::ostream& out) {
    writeBytes(out, std::as_bytes(std::span(&length, 1)));
    out << text;
    for (const auto& [width, tensor] : byWidth) writeBytes(out, tensor->array.bytes());
  });
}

}  // namespace trestle
