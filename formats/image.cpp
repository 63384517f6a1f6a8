#include "formats/image.h"

#include <libdeflate.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "formats/description.h"
#include "formats/file.h"
#include "formats/jpeg.h"

// stb is compiled in privately, so that it cannot clash with a program's own copy.
// Its assertions would abort a debug build, and one fails whenever a sound image is shrunk by a little.
#define STBI_ASSERT(condition) static_cast<void>(sizeof(condition))
#define STBIR_ASSERT STBI_ASSERT
#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_ONLY_PNG
#define STBI_ONLY_BMP
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_FAILURE_USERMSG
#include <stb_image.h>
#define STB_IMAGE_RESIZE_IMPLEMENTATION
#define STB_IMAGE_RESIZE_STATIC
#include <stb_image_resize.h>

namespace trestle {
namespace {

constexpr int64_t mostBytes = int64_t{1} << 30;
constexpr int64_t mostPixels = int64_t{1} << 28;
constexpr std::string_view pngMagic = "\x89PNG";
constexpr std::string_view bmpMagic = "BM";
constexpr size_t chunkHeadBytes = 8;

bool isJpeg(std::string_view file) { return file.starts_with('\xff'); }

/// Bytes past the end count as 0.
size_t numberAt(std::string_view bytes, size_t at, size_t width, bool bigEndian) {
  size_t value = 0;
  for (size_t i = 0; i < width; ++i) {
    const size_t place = at + (bigEndian ? i : width - 1 - i);
    value = (value * 256) + (place < bytes.size() ? static_cast<uint8_t>(bytes[place]) : 0);
  }
  return value;
}

/// The contents of a PNG's chunks of one type; none for another file. stb would allocate what a chunk claims.
std::vector<std::string_view> chunksOf(std::string_view file, std::string_view type) {
  constexpr size_t firstChunk = 8;
  std::vector<std::string_view> chunks;
  for (size_t at = firstChunk; file.starts_with(pngMagic);) {
    const size_t length = numberAt(file, at, 4, true);
    if (at + chunkHeadBytes + length > file.size()) throw InputError("the file is cut short or damaged");
    if (file.substr(at + 4, 4) == "IEND") break;
    if (file.substr(at + 4, 4) == type) chunks.push_back(file.substr(at + chunkHeadBytes, length));
    at += chunkHeadBytes + length + 4;  // Past its checksum.
  }
  return chunks;
}

/// Where the first segment of a JPEG from `at` on starts, past any coded pixels; npos if there is none.
size_t findSegment(std::string_view file, size_t at) {
  for (; (at = file.find('\xff', at)) != std::string_view::npos; ++at) {
    const size_t marker = numberAt(file, at + 1, 1, true);
    if (marker == 0xd9) break;  // The end of the image.
    if (marker != 0 && marker != 0xff && (marker < 0xd0 || marker > 0xd8)) return at;
  }
  return std::string_view::npos;
}

size_t endOfSegment(std::string_view file, size_t at) { return at + 2 + numberAt(file, at + 2, 2, true); }

/// The EXIF data of a JPEG or a PNG, from its TIFF header on; empty if there is none.
std::string_view exifOf(std::string_view file) {
  constexpr char startOfScan = '\xda';
  constexpr std::string_view exif("Exif\0\0", 6);
  for (size_t at = isJpeg(file) ? findSegment(file, 0) : file.size();
       at < file.size() && at + 4 < file.size() && file[at + 1] != startOfScan;
       at = findSegment(file, endOfSegment(file, at))) {
    if (file.substr(at + 4).starts_with(exif)) return file.substr(at + 4 + exif.size());
  }
  const std::vector<std::string_view> chunks = chunksOf(file, "eXIf");
  return chunks.empty() ? "" : chunks[0];
}

/// Cameras store what the sensor saw, and say in EXIF data how to turn it: 1 to 8.
size_t orientationOf(std::string_view file) {
  constexpr size_t orientationTag = 0x112;
  const std::string_view tiff = exifOf(file);
  const auto read = [&](size_t place, size_t width) {
    return numberAt(tiff, place, width, tiff.starts_with("MM"));
  };
  const size_t directory = read(4, 4);
  for (size_t i = 0; i < read(directory, 2); ++i) {
    const size_t entry = directory + 2 + (12 * i);
    if (read(entry, 2) == orientationTag && read(entry + 8, 2) <= 8) return read(entry + 8, 2);
  }
  return 1;
}

/// At best a pixel is a bit, which a PNG deflates 1032 to 1, and a JPEG has a bit for each 8 by 8.
int64_t mostPixelsPerByte(std::string_view file) {
  if (file.starts_with(pngMagic)) return int64_t{8} * 1032;
  return file.starts_with(bmpMagic) ? 8 : 8 * 64;
}

void appendNumber(std::string& bytes, size_t value, size_t width, bool bigEndian) {
  for (size_t i = 0; i < width; ++i)
    bytes += static_cast<char>(value >> (8 * (bigEndian ? width - 1 - i : i)));
}

/// The same PNG with its data stored plainly, since stb takes twice as long to inflate it as libdeflate does.
/// Empty for one that is huge or unusual, and left to stb. Checksums are left out, as stb reads none.
std::string inflated(std::string_view file, size_t height, size_t rowSamples) {
  constexpr size_t bitDepth = 24;
  constexpr size_t mostInflated = size_t{64} << 20;
  constexpr size_t longestBlock = 0xffff;
  const size_t room = height * (1 + (rowSamples * (numberAt(file, bitDepth, 1, true) > 8 ? 2 : 1)));
  const std::vector<std::string_view> chunks = chunksOf(file, "IDAT");
  if (chunks.empty() || room > mostInflated) return {};
  std::string png(file.substr(0, chunks[0].data() - file.data() - chunkHeadBytes));
  std::string packed;
  for (const std::string_view chunk : chunks) packed += chunk;
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  const auto plain = std::make_unique_for_overwrite<char[]>(room);
  size_t size = 0;
  if (!inflater || libdeflate_zlib_decompress(inflater.get(), packed.data(), packed.size(), plain.get(), room,
                                              &size) != LIBDEFLATE_SUCCESS) {
    return {};
  }
  const size_t blocks = (size / longestBlock) + 1;
  png.reserve(png.size() + size + (5 * blocks) + 32);
  appendNumber(png, 2 + (5 * blocks) + size + 4, 4, true);
  png += "IDAT\x78\x01";
  for (size_t block = 0; block < blocks; ++block) {
    const size_t length = std::min(longestBlock, size - (block * longestBlock));
    appendNumber(png, block + 1 == blocks ? 1 : 0, 1, false);
    appendNumber(png, length | (~length << 16U), 4, false);
    png.append(&plain[block * longestBlock], length);
  }
  png.append(12, '\0').append("IEND").append(4, '\0');
  return png;
}

/// Rows of pixels, each of `channels` bytes.
struct Picture {
  std::unique_ptr<uint8_t, void (*)(void*)> pixels{nullptr, std::free};
  int height = 0;
  int width = 0;
  int channels = 0;
  /// How much of the height and of the width the image fills. A shrunk JPEG may end within its last pixels.
  float heightFilled = 1;
  float widthFilled = 1;
};

/// Drops each pixel's last channel, its opacity.
void putOnWhite(Picture& picture) {
  const int colours = --picture.channels;
  uint8_t* out = picture.pixels.get();
  const uint8_t* in = out;
  for (int64_t left = int64_t{picture.height} * picture.width; left > 0; --left, in += colours + 1) {
    const int opacity = in[colours];
    for (int c = 0; c < colours; ++c) *out++ = ((in[c] * opacity) + (255 * (255 - opacity)) + 127) / 255;
  }
}

/// With no pixels, and the channels that the file has.
Picture headerOf(std::string_view file) {
  if (isJpeg(file)) {
    const JpegReader reader(file);
    return {.height = reader.height(), .width = reader.width(), .channels = reader.isGrey() ? 1 : 3};
  }
  Picture picture;
  if (stbi_info_from_memory(reinterpret_cast<const stbi_uc*>(file.data()), static_cast<int>(file.size()),
                            &picture.width, &picture.height, &picture.channels) == 0)
    throw InputError("this is not a PNG, JPEG or BMP image, or it is damaged");
  return picture;
}

/// A flat input takes the picture at its own size.
bool isFlat(const Dims& shape) { return shape[0] * shape[1] == 1; }

/// The channels to decode to, for an input of this shape. Throws unless the picture can fill it.
int channelsFor(std::string_view file, int64_t height, int64_t width, const Dims& shape) {
  const int64_t pixels = width * std::abs(height);  // A BMP's may be negative.
  if (pixels > mostPixels || pixels <= 0)
    throw InputError("it has {} pixels; the limit is from 1 to {}", pixels, mostPixels);
  // Before the memory is taken. And stb would fill in what a BMP lacks.
  if (pixels > std::ssize(file) * mostPixelsPerByte(file) ||
      (file.starts_with(bmpMagic) && numberAt(file, 2, 4, false) > file.size()))
    throw InputError("the file is cut short: its {} bytes do not hold all {} pixels", file.size(), pixels);

  const bool flat = isFlat(shape);
  if (flat && shape[2] != pixels && shape[2] != 3 * pixels) {
    throw InputError("its {} pixels do not fit a flat input of {}; give the input a height and a width",
                     pixels, shape[2]);
  }
  return static_cast<int>(flat ? shape[2] / pixels : shape[0]);
}

/// `shape` is turned as the picture is stored. A large picture comes shrunk, to no less than three times that
/// size, from where resizing gives much the same as from the whole.
Picture decodeJpeg(std::string_view file, const Dims& shape) {
  JpegReader reader(file);
  const int height = reader.height();
  const int width = reader.width();
  Picture picture{.channels = channelsFor(file, height, width, shape)};
  int factor = isFlat(shape) ? 1 : 8;
  while (factor > 1 && (height < 3 * shape[1] * factor || width < 3 * shape[2] * factor)) factor /= 2;
  reader.shrink(factor);
  picture.height = reader.height();
  picture.width = reader.width();
  picture.heightFilled = static_cast<float>(height) / static_cast<float>(picture.height * factor);
  picture.widthFilled = static_cast<float>(width) / static_cast<float>(picture.width * factor);
  picture.pixels.reset(
      static_cast<uint8_t*>(std::malloc(int64_t{picture.height} * picture.width * picture.channels)));
  if (!picture.pixels) throw std::bad_alloc();
  reader.read(picture.channels, picture.pixels.get());
  return picture;
}

Picture decodePngOrBmp(std::string_view file, const Dims& shape) {
  Picture picture = headerOf(file);
  int stored = picture.channels;
  const int wanted = channelsFor(file, picture.height, picture.width, shape);
  // A PNG can name one colour as transparent, which its header does not tell.
  const bool opacity = wanted < 4 && (stored % 2 == 0 || !chunksOf(file, "tRNS").empty());
  picture.channels = wanted + (opacity ? 1 : 0);
  const std::string plain = inflated(file, std::abs(picture.height), int64_t{picture.width} * stored);
  if (!plain.empty()) file = plain;
  picture.pixels.reset(stbi_load_from_memory(reinterpret_cast<const stbi_uc*>(file.data()),
                                             static_cast<int>(file.size()), &picture.width, &picture.height,
                                             &stored, picture.channels));
  if (!picture.pixels) {
    const char* reason = stbi_failure_reason();
    throw InputError("the image cannot be decoded: {}", reason != nullptr ? reason : "it is damaged");
  }
  if (opacity) putOnWhite(picture);
  return picture;
}

void convert(std::string_view file, const Dims& shape, std::span<std::byte> out) {
  const size_t orientation = orientationOf(file);
  const bool sideways = orientation >= 5;
  const bool flat = isFlat(shape);
  const Dims turned = sideways && !flat ? Dims{shape[0], shape[2], shape[1]} : shape;
  const Picture picture = isJpeg(file) ? decodeJpeg(file, turned) : decodePngOrBmp(file, turned);
  const int channels = picture.channels;

  // The wanted size, as the picture is stored.
  int height = flat ? picture.height : static_cast<int>(turned[1]);
  int width = flat ? picture.width : static_cast<int>(turned[2]);
  const uint8_t* pixels = picture.pixels.get();
  std::vector<uint8_t> resized;
  if (height != picture.height || width != picture.width) {
    resized.resize(out.size());
    if (stbir_resize_region(pixels, picture.width, picture.height, 0, resized.data(), width, height, 0,
                            STBIR_TYPE_UINT8, channels, STBIR_ALPHA_CHANNEL_NONE, 0, STBIR_EDGE_CLAMP,
                            STBIR_EDGE_CLAMP, STBIR_FILTER_TRIANGLE, STBIR_FILTER_TRIANGLE,
                            STBIR_COLORSPACE_LINEAR, nullptr, 0, 0, picture.widthFilled,
                            picture.heightFilled) == 0) {
      throw std::bad_alloc();
    }
    pixels = resized.data();
  }

  int64_t down = int64_t{width} * channels;
  int64_t across = channels;
  if (Dims{3, 4, 6, 7}.contains(orientation)) pixels += (height - 1) * std::exchange(down, -down);
  if (Dims{2, 3, 7, 8}.contains(orientation)) pixels += (width - 1) * std::exchange(across, -across);
  if (sideways) {
    std::swap(down, across);
    std::swap(height, width);
  }
  if (across == 1 && down == width) {
    std::copy_n(reinterpret_cast<const std::byte*>(pixels), out.size(), out.data());
    return;
  }
  std::byte* next = out.data();
  for (int c = 0; c < channels; ++c) {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) *next++ = std::byte{pixels[c + (y * down) + (x * across)]};
    }
  }
}

}  // namespace

bool hasImageEnding(const std::filesystem::path& path) {
  const std::string ending = endingOf(path);
  return ending == ".png" || ending == ".jpg" || ending == ".jpeg" || ending == ".jfif" || ending == ".bmp";
}

Dims imageShape(const std::filesystem::path& path) {
  const std::string file = readFile(path, mostBytes);
  return namingFile(path, [&] {
    const Picture picture = headerOf(file);
    const Dims shape{picture.channels < 3 ? 1 : 3, std::abs(int64_t{picture.height}), picture.width};
    return orientationOf(file) >= 5 ? Dims{shape[0], shape[2], shape[1]} : shape;
  });
}

void readImage(const std::filesystem::path& path, const Dims& shape, std::span<std::byte> out) {
  if (!Dims{1, 3, 4}.contains(shape[0]) || shape[1] * shape[2] > mostPixels ||
      shape.count() != std::ssize(out)) {
    throw InputError(
        "an image cannot be read as {}; shapes are channels:height:width, with 1, 3 or 4 channels",
        toColonString(shape));
  }
  const std::string file = readFile(path, mostBytes);
  namingFile(path, [&] { convert(file, shape, out); });
}

}  // namespace trestle
