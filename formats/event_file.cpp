#include "formats/event_file.h"

#include <array>
#include <bit>
#include <chrono>
#include <utility>

#include "graph/error.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view namePrefix = "events.out.tfevents.";

/// A field's number times 8, plus its wire type: 0 a varint, 1 eight bytes, 2 a length, 5 four bytes.
enum Key : uint8_t {
  eventWallTime = (1 * 8) + 1,
  eventStep = 2 * 8,
  eventFileVersion = (3 * 8) + 2,
  eventSummary = (5 * 8) + 2,
  eventSessionLog = (7 * 8) + 2,
  sessionStatus = 1 * 8,
  summaryValue = (1 * 8) + 2,
  valueTag = (1 * 8) + 2,
  valueSimple = (2 * 8) + 5,
};
constexpr uint64_t statusStart = 1;

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

template <class T>
std::string bytesOf(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string field(Key key, const std::string& bytes) { return varint(key) + bytes; }
std::string sized(Key key, const std::string& bytes) { return field(key, varint(bytes.size()) + bytes); }

/// CRC-32C, rotated and offset as the format asks. zlib has only the other CRC-32.
std::string checksum(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1U) ^ ((table[byte] & 1U) * 0x82f63b78);
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes)
    crc = (crc >> 8U) ^ table[static_cast<uint8_t>(crc ^ static_cast<uint8_t>(byte))];
  return bytesOf(std::rotr(~crc, 15) + 0xa282ead8);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// Readers take files in the order of their names.
EventFile::EventFile(const fs::path& folder)
    : path_(folder / fmt::format("{}{:.6f}.trestle", namePrefix, now())) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) throw InputError("cannot create the folder '{}': {}", folder.string(), failure.message());
  out_.open(path_, std::ios::binary);
  if (!out_)
    throw InputError("cannot write in '{}': {}", folder.string(), std::generic_category().message(errno));
  writeEvent(0, sized(eventFileVersion, "brain.Event:2"));
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, failure)) {
    if (entry.path().filename().string().starts_with(namePrefix))
      followsOthers_ =
          followsOthers_ || std::cmp_greater(entry.file_size(failure), std::streamoff{out_.tellp()});
  }
}

void EventFile::startAt(int64_t step) {
  writeEvent(step, sized(eventSessionLog, field(sessionStatus, varint(statusStart))));
}

void EventFile::add(int64_t step, std::span<const Point> points) {
  std::string summary;
  for (const auto& [tag, value] : points)
    summary +=
        sized(summaryValue, sized(valueTag, tag) + field(valueSimple, bytesOf(static_cast<float>(value))));
  writeEvent(step, sized(eventSummary, summary));
}

void EventFile::writeEvent(int64_t step, const std::string& content) {
  const std::string event = field(eventWallTime, bytesOf(now())) + field(eventStep, varint(step)) + content;
  const std::string length = bytesOf<uint64_t>(event.size());
  out_ << length << checksum(length) << event << checksum(event);
}

void EventFile::flush() {
  if (!out_.flush())
    throw Error("cannot write '{}': {}", path_.string(), std::generic_category().message(errno));
}

}  // namespace trestle
