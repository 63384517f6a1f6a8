#include "formats/idx.h"

#include <zlib.h>

#include <algorithm>
#include <memory>

#include "engine/system.h"
#include "formats/file.h"

namespace trestle {
namespace {

/// Up to `most` bytes. Memory grows with what the file really holds, not with what its header claims.
std::vector<std::byte> readUpTo(gzFile file, int64_t most) {
  constexpr int64_t block = 1 << 20;
  std::vector<std::byte> bytes;
  while (std::ssize(bytes) < most) {
    const int64_t have = std::ssize(bytes);
    const int64_t want = std::min(block, most - have);
    if (bytes.capacity() < bytes.size() + want) os::reserve(bytes, std::min(most, 8 * (have + want)));
    bytes.resize(have + want);
    const int got = gzread(file, &bytes[have], static_cast<unsigned>(want));
    int status = Z_OK;
    gzerror(file, &status);
    if (status == Z_BUF_ERROR) throw InputError("the compressed data is cut short");
    if (got < 0) throw InputError("the data is damaged or cannot be read");
    bytes.resize(have + got);
    if (got < want) break;
  }
  return bytes;
}

uint32_t readWord(gzFile file) {
  const std::vector<std::byte> bytes = readUpTo(file, 4);
  if (bytes.size() < 4) throw InputError("not an idx file: it ends within the header");
  return decodeElements(bytes, elementFormat(DType::u32), {}, std::endian::big).values<uint32_t>()[0];
}

const ElementFormat& formatOf(uint32_t code) {
  switch (code) {
    case 0x08: return elementFormat(DType::u8);
    case 0x09: return elementFormat(DType::i8);
    case 0x0b: return *std::ranges::find(elementFormats(), "i2", &ElementFormat::numpy);
    case 0x0c: return elementFormat(DType::i32);
    case 0x0d: return elementFormat(DType::f32);
    case 0x0e: return elementFormat(DType::f64);
    default: throw InputError("not an idx file: it does not start with two zero bytes and an element type");
  }
}

struct Header {
  const ElementFormat& format;
  Dims shape;
};

Header readHeader(gzFile file) {
  const uint32_t magic = readWord(file);
  Header header{formatOf(magic / 256)};
  for (uint32_t axis = 0; axis < magic % 256; ++axis) header.shape.push_back(readWord(file));
  return header;
}

Array parseIdx(gzFile file, int64_t fileBytes) {
  constexpr int64_t bestDeflation = 1032;
  const auto [format, shape] = readHeader(file);
  const int64_t needed = shape.count() * format.bytes;
  if (needed > fileBytes * (gzdirect(file) != 0 ? 1 : bestDeflation)) {
    throw InputError(
        "the shape {} needs {} bytes of data, which a file of {} cannot hold; it may be cut short",
        toString(shape), needed, fileBytes);
  }
  std::vector<std::byte> bytes = readUpTo(file, needed);
  // Reading to the end is also what makes zlib verify the checksum.
  if (!readUpTo(file, 1).empty())
    throw InputError("there is more data than the shape {} needs", toString(shape));
  if (format.bytes == 1 && std::ssize(bytes) == needed) return {{format.dtype, shape}, std::move(bytes)};
  return decodeElements(bytes, format, shape, std::endian::big);
}

template <class Read>
auto withFile(const std::filesystem::path& path, const Read& read) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) throw Error("cannot open '{}'", path.string());
  return namingFile(path, [&] { return read(file.get()); });
}

}  // namespace

Array readIdx(const std::filesystem::path& path) {
  const MappedFile mapped(path);  // Its errors say more than zlib's.
  return withFile(path, [&](gzFile file) { return parseIdx(file, std::ssize(mapped.bytes())); });
}

std::optional<MappedArray> mapIdx(const std::filesystem::path& path) {
  const auto mapped = std::make_shared<const MappedFile>(path);
  return withFile(path, [&](gzFile file) -> std::optional<MappedArray> {
    const auto [format, shape] = readHeader(file);
    if (gzdirect(file) == 0 || format.bytes > 1) return std::nullopt;
    const std::span<const std::byte> data = mapped->bytes().subspan(gztell(file));
    if (std::ssize(data) != shape.count()) return std::nullopt;
    return MappedArray{{format.dtype, shape}, {mapped, data.data()}};
  });
}

}  // namespace trestle
