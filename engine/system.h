// What the standard library lacks. The library calls the operating system only through these, which
// engine/system/ defines in one file for each kind of system.
#pragma once

#include <cstdint>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace trestle::os {

/// `alignment` is a power of two. Null if there is not enough memory.
void* allocate(int64_t bytes, int64_t alignment);
void release(void* memory) noexcept;
/// Where the system has them. Filling fresh memory then takes a quarter of the time.
void preferLargePages(void* memory, int64_t bytes);
/// For a vector or string that may be long, and is about to be filled.
void reserve(auto& values, int64_t count) {
  values.reserve(count);
  preferLargePages(values.data(), count * static_cast<int64_t>(sizeof values[0]));
}
/// With swap space, where the system has a fixed amount.
int64_t totalMemoryBytes();

int64_t processId();
/// Calls it as the process exits. There is room for one. Only glibc tells the status; elsewhere it is 0.
void atExit(void (*call)(int status));

/// With the dot.
std::string_view libraryExtension();
/// Between the paths in an environment variable.
char pathListSeparator();
/// Throws Error with the system's reason.
void* openLibrary(const std::filesystem::path& path);
void* findSymbol(void* library, const std::string& name);
/// The program, and the library or program that this code is in. Empty if unknown.
std::filesystem::path programFile();
std::filesystem::path ownFile();

// The core uses none of the rest, and only POSIX systems have it.

/// 0 if unknown.
int64_t peakResidentBytes();
/// A container's share of the processor, rounded up to whole cores; 0 if it has no limit.
int quotaInCores();
/// Lets the calling thread run on any of these, if there are some and the system can.
void bindThread(std::span<const int> cores);

void beforeFork(void (*call)());
/// Runs `produce` in a copy of this process, for so many seconds of processor time at most, while `consume`
/// reads what it writes. If the copy dies or throws, the stream just ends.
void pipeFromChild(int64_t seconds, const std::function<void(std::FILE*)>& produce,
                   const std::function<void(std::FILE*)>& consume);

bool isTerminal(std::FILE* stream);
/// 0 if it does not say.
int terminalColumns(std::FILE* stream);
std::tm localTime();
/// By the shell's rules for *, ? and [].
bool matches(const std::string& pattern, const std::string& name);

/// An open file. Failures are thrown as std::system_error.
class File {
 public:
  enum class Use : uint8_t {
    read,
    map,     ///< Does not wait for a pipe's writer.
    create,  ///< It must not exist.
    append,  ///< Creates it if need be. This and the next do not follow a link.
    lock,
  };
  struct Status {
    int64_t size;
    bool isFolder;
    bool isRegular;
  };

  File(const std::filesystem::path& path, Use use);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  Status status() const;
  /// False once it has been removed or renamed.
  bool isAt(const std::filesystem::path& path) const;
  /// The count, which is 0 only at the end.
  int64_t readSome(std::span<char> bytes) const;
  int64_t writeSome(std::string_view bytes) const;
  void clear() const;
  void flushToDisk() const;
  /// Advisory, and held until the file is closed. False if another has it, or the file system has no locks.
  bool lock(bool waits) const;
  /// Read-only. It outlives the File.
  void* map(size_t bytes) const;
  static void unmap(void* address, size_t bytes) noexcept;

  static void checkWritable(const std::filesystem::path& path);

 private:
  int descriptor_;
};

/// A file with no name in any folder, which can be opened by `pathOf` until it is closed.
int openUnnamed(std::string_view contents);
std::string pathOf(int unnamed);
void closeUnnamed(int unnamed) noexcept;

}  // namespace trestle::os
