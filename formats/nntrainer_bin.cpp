#include "formats/nntrainer_bin.h"

#include <ostream>

#include "formats/elements.h"
#include "formats/file.h"

namespace trestle {
namespace {

constexpr std::string_view marker = "adam";
constexpr int64_t markerBytes = 4;
constexpr int64_t progressBytes = 8;

void writeFloats(std::ostream& out, const std::vector<Array>& arrays) {
  for (const Array& array : arrays) writeBytes(out, array.to(DType::f32).bytes());
}

/// Why a file is too small for the weights, if that can be told. An integer-quantised tensor starts with its
/// scheme, a 16-bit number below 8, and takes from half a byte to just over 2 bytes a value.
std::string narrowerType(std::string_view bytes, int64_t weightBytes) {
  const int64_t size = std::ssize(bytes);
  if (size < 4 || size * 8 < weightBytes || size * 5 > weightBytes * 3) return "";
  if (size == weightBytes / 2 || size == (weightBytes / 2) + progressBytes) return "FP16 weights";
  const bool hasScheme = static_cast<uint8_t>(bytes[0]) < 8 && bytes[1] == 0;
  return hasScheme ? "integer-quantised weights (QINT4, QINT8, QINT16, UINT4, UINT8 or UINT16)"
                   : "block-quantised weights (Q4_0, Q4_K or Q6_K)";
}

}  // namespace

BinFile readBin(const std::filesystem::path& path, const std::vector<Dims>& shapes,
                const std::vector<bool>& trained) {
  int64_t weightBytes = 0;
  int64_t momentBytes = 0;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const int64_t bytes = byteSize(DType::f32, shapes[i].count());
    weightBytes += bytes;
    if (trained.at(i)) momentBytes += 2 * bytes;
  }

  const MappedFile mapped(path);
  std::span<const std::byte> rest = mapped.bytes();
  BinFile file;
  int64_t extra = std::ssize(rest) - weightBytes;
  file.adamMarker = extra > 0 && mapped.text().substr(weightBytes).starts_with(marker);
  if (file.adamMarker) extra -= markerBytes;
  const bool hasMoments = file.adamMarker && extra == momentBytes + progressBytes;
  // The marker shows that the weights fit; the moments are then of a run with other layers frozen.
  if (file.adamMarker && !hasMoments && extra > progressBytes && extra % progressBytes == 0) {
    warn(fmt::format(
        "{}: only the weights are loaded, because Adam's state is for another set of trainable layers",
        path.string()));
    extra = 0;
  }
  if (extra != 0 && extra != progressBytes && !hasMoments) {
    const std::string narrower = narrowerType(mapped.text(), weightBytes);
    throw InputError(
        "{}: the file has {} bytes, but this model's FP32 weights take {} ({} with the epoch, {} with Adam's "
        "state); it is cut short or belongs to another model{}",
        path.string(), rest.size(), weightBytes, weightBytes + progressBytes,
        weightBytes + markerBytes + momentBytes + progressBytes,
        narrower.empty()
            ? ""
            : fmt::format(", or it holds nntrainer's {}, which cannot be read; save it as FP32", narrower));
  }

  const auto take = [&](DType dtype, const Dims& shape) {
    const std::span<const std::byte> bytes = rest.first(byteSize(dtype, shape.count()));
    rest = rest.subspan(bytes.size());
    return decodeElements(bytes, elementFormat(dtype), shape);
  };
  for (const Dims& shape : shapes) file.weights.push_back(take(DType::f32, shape));
  if (file.adamMarker) rest = rest.subspan(markerBytes);
  for (size_t i = 0; hasMoments && i < shapes.size(); ++i) {
    if (!trained[i]) continue;
    file.moments.push_back(take(DType::f32, shapes[i]));
    file.moments.push_back(take(DType::f32, shapes[i]));
  }
  if (extra != 0) {
    const std::vector<uint32_t> counters = take(DType::u32, {2}).toVector<uint32_t>();
    file.progress = {counters[0], counters[1]};
  }
  return file;
}

void writeBin(const std::filesystem::path& path, const BinFile& file) {
  if (!file.moments.empty() && !file.progress) {
    throw InputError("{}: Adam's moments cannot be stored without the epoch and iteration", path.string());
  }
  writeAtomically(path, [&](std::ostream& out) {
    writeFloats(out, file.weights);
    if (file.adamMarker || !file.moments.empty()) out << marker;
    writeFloats(out, file.moments);
    if (file.progress) {
      const std::array counters{file.progress->first, file.progress->second};
      writeBytes(out, std::as_bytes(std::span(counters)));
    }
  });
}

}  // namespace trestle
