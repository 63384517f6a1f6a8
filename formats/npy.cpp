#include "formats/npy.h"

#include <algorithm>
#include <charconv>
#include <ostream>

#include "formats/description.h"
#include "formats/elements.h"
#include "formats/file.h"

namespace trestle {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

/// The header is a Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
/// Returns what follows the key's colon, up to the end of the header.
std::string_view after(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) throw InputError("the header has no '{}'", key);
  return trim(header.substr(colon + 1));
}

Dims parseShape(std::string_view text) {
  const size_t close = text.find(')');
  if (!text.starts_with('(') || close == std::string_view::npos)
    throw InputError("the header's shape is damaged");
  std::vector<std::string> sizes = split(text.substr(1, close - 1), ',');
  if (sizes.back().empty()) sizes.pop_back();
  Dims shape;
  for (std::string& digits : sizes) {
    if (digits.ends_with('L')) digits.pop_back();  // As Python 2 wrote them.
    int64_t size = -1;
    const char* last = digits.data() + digits.size();
    if (std::from_chars(digits.data(), last, size).ptr != last || size < 0) {
      throw InputError("the header's shape has the size '{}'", digits);
    }
    shape.push_back(size);
  }
  return shape;
}

/// `text` starts with the quoted type, such as '<f4'.
const ElementFormat& parseType(std::string_view text) {
  const bool quoted = text.size() > 2 && (text[0] == '\'' || text[0] == '"');
  const std::string_view name = quoted ? text.substr(2, text.find(text[0], 2) - 2) : "record";
  const auto found = std::ranges::find(elementFormats(), name, &ElementFormat::numpy);
  if (name.empty() || found == elementFormats().end()) {
    throw InputError("the element type '{}' is not supported; save plain numbers, as in x.astype('float32')",
                     name);
  }
  return *found;
}

Array fromColumnMajor(const Array& stored) {
  Array array(stored.dtype(), stored.shape());
  Dims order = allAxes(array.shape().size());
  std::ranges::reverse(order);
  copyStrided(array.shape(), array.dtype(), array.bytes().data(), denseStrides(array.shape()), array.dtype(),
              stored.bytes().data(), denseStrides(array.shape(), order));
  return array;
}

struct Header {
  const ElementFormat& format;
  Dims shape;
  std::endian order;
  bool columnMajor;
  std::span<const std::byte> data;
};

Header parseHeader(const MappedFile& file) {
  const std::string_view text = file.text();
  if (text.starts_with("PK"))
    throw InputError("this is a zip archive (.npz?); save each array with numpy.save");
  if (text.size() < 12 || !text.starts_with(magic)) throw InputError("not a .npy file");
  const auto byte = [&](size_t at) { return std::to_integer<size_t>(file.bytes()[at]); };
  if (byte(6) < 1 || byte(6) > 3) throw InputError(".npy version {} is not supported, only 1 to 3", byte(6));

  const size_t start = byte(6) == 1 ? 10 : 12;
  size_t length = 0;
  for (size_t at = start - 1; at >= 8; --at) length = (length * 256) + byte(at);
  if (length > text.size() - start || length > UINT16_MAX)
    throw InputError("the header is cut short or damaged");
  const std::string_view header = text.substr(start, length);

  const std::string_view type = after(header, "descr");
  const ElementFormat& format = parseType(type);
  const std::string_view fortran = after(header, "fortran_order");
  if (!fortran.starts_with("True") && !fortran.starts_with("False")) {
    throw InputError("the header's fortran_order is neither True nor False");
  }
  return {format, parseShape(after(header, "shape")), type[1] == '>' ? std::endian::big : std::endian::little,
          fortran.starts_with("True"), file.bytes().subspan(start + length)};
}

Array parseNpy(const MappedFile& file) {
  const Header header = parseHeader(file);
  Array array = decodeElements(header.data, header.format, header.shape, header.order);
  if (header.columnMajor && array.count() > 0) return fromColumnMajor(array);
  return array;
}

}  // namespace

Array readNpy(const std::filesystem::path& path) {
  const MappedFile file(path);
  return namingFile(path, [&] { return parseNpy(file); });
}

std::optional<MappedArray> mapNpy(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const Header header = namingFile(path, [&] { return parseHeader(*file); });
  const TensorType type{header.format.dtype, header.shape};
  const bool asStored = header.order == std::endian::little && !header.columnMajor &&
                        &header.format == &elementFormat(type.dtype) &&
                        std::ssize(header.data) == type.bytes() &&
                        (header.data.data() - file->bytes().data()) % header.format.bytes == 0;
  return asStored ? std::optional(MappedArray{type, {file, header.data.data()}}) : std::nullopt;
}

void writeNpy(const std::filesystem::path& path, const Array& array) {
  const DType wide = array.dtype() == DType::bf16 ? DType::f32 : arithmeticType(array.dtype());
  if (wide != array.dtype()) {
    writeNpy(path, array.to(wide));
    return;
  }
  const ElementFormat& format = elementFormat(wide);
  std::string sizes;
  for (const int64_t size : array.shape()) sizes += fmt::format("{}, ", size);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                   format.bytes == 1 ? '|' : '<', format.numpy, sizes);
  // The data starts at a multiple of 64, counting the 10 bytes before the header.
  header.append(63 - ((10 + header.size()) % 64), ' ').push_back('\n');
  const auto length = static_cast<uint16_t>(header.size());
  writeAtomically(path, [&](std::ostream& out) {
    out << magic << '\1' << '\0';
    writeBytes(out, std::as_bytes(std::span(&length, 1)));
    out << header;
    writeBytes(out, array.bytes());
  });
}

}  // namespace trestle
