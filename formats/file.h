// Reading and writing whole files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <span>
#include <string>
#include <string_view>

#include "graph/error.h"

namespace trestle {

/// The end of its name from the last dot, in lower case.
std::string endingOf(const std::filesystem::path& path);

/// The bytes of a file or a pipe. Throws InputError if there are more than `limit`.
std::string readFile(const std::filesystem::path& path, int64_t limit);

/// A file's bytes, read-only, fetched from disk as they are touched.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(address_), size_}; }
  std::string_view text() const { return {static_cast<const char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

/// Text in memory with a path, for libraries that read only from files.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view text);
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  std::string path() const;

 private:
  int descriptor_;
};

/// Replaces the file with what `write` produces, or, on any failure, leaves it as it was.
/// A symbolic link is written through. A device or a pipe cannot be replaced, so it is written directly.
void writeAtomically(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

/// Throws InputError if writeAtomically could not start, so that a run can fail before its work.
/// Also removes from that folder what writes that were killed have left behind.
void checkWritable(const std::filesystem::path& path);

void writeBytes(std::ostream& out, std::span<const std::byte> bytes);

/// Returns `read()`, putting the path in front of the message of any InputError.
template <class Read>
auto namingFile(const std::filesystem::path& path, const Read& read) {
  try {
    return read();
  } catch (const InputError& problem) {
    throw InputError("{}: {}", path.string(), problem.what());
  }
}

}  // namespace trestle
