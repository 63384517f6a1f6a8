#include "formats/mapped_zip.h"

#include "formats/byte_reader.h"

namespace trestle {
namespace {

constexpr uint64_t mostEntries = uint64_t{1} << 20;

/// The rest of a record that starts with `signature`, after so many bytes of it.
ByteReader recordAt(std::string_view file, uint64_t offset, std::string_view signature, size_t skipped) {
  const std::string_view record = ByteReader(file, offset).rest();
  if (!record.starts_with(signature)) throw InputError("its zip directory is damaged");
  return ByteReader(record, skipped);
}

/// How many entries there are, and where their list starts.
std::pair<uint64_t, uint64_t> findDirectory(std::string_view file) {
  constexpr size_t longestEnd = 22 + UINT16_MAX;
  constexpr size_t locatorBytes = 20;
  const size_t tail = file.size() - std::min(file.size(), longestEnd);
  const size_t found = file.substr(tail).rfind("PK\5\6");
  if (found == std::string_view::npos) throw InputError("it is cut short: its zip directory is missing");
  const size_t end = tail + found;
  if (end >= locatorBytes && file.substr(end - locatorBytes).starts_with("PK\6\7")) {
    ByteReader wide =
        recordAt(file, ByteReader(file, end - locatorBytes + 8).number<uint64_t>(), "PK\6\6", 32);
    const auto count = wide.number<uint64_t>();
    wide.take(8);
    return {count, wide.number<uint64_t>()};
  }
  return {ByteReader(file, end + 10).number<uint16_t>(), ByteReader(file, end + 16).number<uint32_t>()};
}

/// The extra field that has the numbers which 32 bits cannot hold.
ByteReader wideFields(ByteReader extras) {
  while (extras.rest().size() >= 4) {
    const auto id = extras.number<uint16_t>();
    const std::string_view field = extras.take(extras.number<uint16_t>());
    if (id == 1) return ByteReader(field);
  }
  return ByteReader("");
}

}  // namespace

std::map<std::string_view, std::string_view> mapZip(std::string_view file) {
  auto [count, at] = findDirectory(file);
  if (count > mostEntries) throw InputError("it has {} entries; the limit is {}", count, mostEntries);
  std::map<std::string_view, std::string_view> entries;
  for (; count > 0; --count) {
    ByteReader record = recordAt(file, at, "PK\1\2", 10);
    const auto method = record.number<uint16_t>();
    record.take(8);
    uint64_t stored = record.number<uint32_t>();
    uint64_t size = record.number<uint32_t>();
    const auto nameBytes = record.number<uint16_t>();
    const auto extraBytes = record.number<uint16_t>();
    const auto commentBytes = record.number<uint16_t>();
    record.take(8);
    uint64_t offset = record.number<uint32_t>();
    const std::string_view name = record.take(nameBytes);
    ByteReader wide = wideFields(ByteReader(record.take(extraBytes)));
    for (uint64_t* number : {&size, &stored, &offset}) {
      if (*number == UINT32_MAX) *number = wide.number<uint64_t>();
    }
    record.take(commentBytes);
    at = file.size() - record.rest().size();
    if (method != 0 || stored != size)
      throw InputError("its entries are compressed; load it and save it again");

    ByteReader local = recordAt(file, offset, "PK\3\4", 26);
    const uint64_t localNameBytes = local.number<uint16_t>();
    local.take(localNameBytes + local.number<uint16_t>());
    entries[name] = local.take(size);
  }
  return entries;
}

}  // namespace trestle
