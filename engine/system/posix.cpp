// Linux, and other POSIX systems, where the files under /proc and /sys are missing and so read as nothing.
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sched.h>
#include <sys/sysinfo.h>
#endif

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <system_error>

#include "engine/system.h"
#include "graph/error.h"

namespace trestle::os {
namespace {

namespace fs = std::filesystem;

/// The result of a call, which is repeated if a signal interrupts it.
auto checked(const auto& call) {
  while (true) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

#ifdef __linux__
int openPipe(int* ends) { return pipe2(ends, O_CLOEXEC); }
int createUnnamed() { return memfd_create("trestle", MFD_CLOEXEC); }
constexpr std::string_view descriptorFolder = "/proc/self/fd";
#else
int openPipe(int* ends) {
  return pipe(ends) != 0 ? -1 : fcntl(ends[0], F_SETFD, FD_CLOEXEC) | fcntl(ends[1], F_SETFD, FD_CLOEXEC);
}
int createUnnamed() {
  std::string name = fs::temp_directory_path() / "trestle-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(name.c_str());
  return descriptor;
}
constexpr std::string_view descriptorFolder = "/dev/fd";
#endif

/// It must not return into the parent's code, nor run its handlers.
[[noreturn]] void runChild(int descriptor, rlim_t seconds, const std::function<void(std::FILE*)>& produce) {
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGPIPE}) std::signal(number, SIG_DFL);
  const rlimit none{0, 0};
  const rlimit time{seconds, seconds};
  setrlimit(RLIMIT_CORE, &none);
  setrlimit(RLIMIT_CPU, &time);
  std::FILE* out = fdopen(descriptor, "w");
  if (out == nullptr) _exit(1);
  try {
    produce(out);
  } catch (...) {
    _exit(1);
  }
  _exit(std::fclose(out));
}

int flagsFor(File::Use use) {
  switch (use) {
    case File::Use::read: return O_RDONLY;
    case File::Use::map: return O_RDONLY | O_NONBLOCK;
    case File::Use::create: return O_WRONLY | O_CREAT | O_EXCL;
    case File::Use::append: return O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW;
    case File::Use::lock: break;
  }
  return O_WRONLY | O_NOFOLLOW | O_NONBLOCK;
}

struct stat statusOf(int descriptor) {
  struct stat status{};
  checked([&] { return fstat(descriptor, &status); });
  return status;
}

}  // namespace

// Large buffers ask for huge pages: fewer faults at the start, and fewer misses in address translation.
constexpr int64_t largePage = 2 << 20;

void preferLargePages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  size_t rest = bytes;
  if (std::align(largePage, largePage, memory, rest) != nullptr) madvise(memory, rest, MADV_HUGEPAGE);
#endif
}

void* allocate(int64_t bytes, int64_t alignment) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= largePage ? largePage : alignment, bytes) != 0) return nullptr;
  preferLargePages(memory, bytes);
  return memory;
}

void release(void* memory) noexcept { std::free(memory); }

int64_t totalMemoryBytes() {
#ifdef __linux__
  struct sysinfo system{};
  if (sysinfo(&system) != 0) return INT64_MAX;
  return static_cast<int64_t>(system.totalram + system.totalswap) * system.mem_unit;
#else
  return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
#endif
}

int64_t processId() { return getpid(); }

void atExit(void (*call)(int status)) {
  static const auto handler = call;
#ifdef __GLIBC__
  on_exit([](int status, void*) { handler(status); }, nullptr);
#else
  std::atexit([] { handler(0); });
#endif
}

std::string_view libraryExtension() { return ".so"; }
char pathListSeparator() { return ':'; }

void* openLibrary(const fs::path& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Error("{}", dlerror());
  return library;
}

void* findSymbol(void* library, const std::string& name) { return dlsym(library, name.c_str()); }

fs::path programFile() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
}

fs::path ownFile() {
  Dl_info info{};
  return dladdr(reinterpret_cast<const void*>(&flagsFor), &info) != 0 ? info.dli_fname : "";
}

// Not from getrusage, whose figure starts from that of the parent process.
int64_t peakResidentBytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

int quotaInCores() {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return period > 0 ? static_cast<int>((quota + period - 1) / period) : 0;
}

void bindThread([[maybe_unused]] std::span<const int> cores) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  if (!cores.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
}

void beforeFork(void (*call)()) { pthread_atfork(call, nullptr, nullptr); }

void pipeFromChild(int64_t seconds, const std::function<void(std::FILE*)>& produce,
                   const std::function<void(std::FILE*)>& consume) {
  const auto failure = [](int code) {
    return Error("cannot start a process: {}", std::generic_category().message(code));
  };
  std::array<int, 2> ends{};
  if (openPipe(ends.data()) != 0) throw failure(errno);
  const pid_t child = fork();
  if (child == 0) {
    close(ends[0]);
    runChild(ends[1], seconds, produce);
  }
  std::FILE* in = child < 0 ? nullptr : fdopen(ends[0], "r");
  const int code = errno;
  close(ends[1]);
  if (in == nullptr) {
    close(ends[0]);
    throw failure(code);
  }
  // A child that is still writing ends when the pipe is closed.
  const auto finish = [child](std::FILE* stream) {
    std::fclose(stream);
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  };
  const std::unique_ptr<std::FILE, decltype(finish)> stream(in, finish);
  consume(stream.get());
}

bool isTerminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

int terminalColumns(std::FILE* stream) {
  winsize window{};
  return ioctl(fileno(stream), TIOCGWINSZ, &window) == 0 ? window.ws_col : 0;
}

std::tm localTime() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return parts;
}

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// Not repeated after a signal, so that Ctrl-C ends the wait for a pipe's writer.
File::File(const fs::path& path, Use use) : descriptor_(open(path.c_str(), flagsFor(use) | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
}

File::~File() { close(descriptor_); }

File::Status File::status() const {
  const struct stat own = statusOf(descriptor_);
  return {own.st_size, S_ISDIR(own.st_mode), S_ISREG(own.st_mode)};
}

bool File::isAt(const fs::path& path) const {
  struct stat named{};
  return stat(path.c_str(), &named) == 0 && named.st_ino == statusOf(descriptor_).st_ino;
}

int64_t File::readSome(std::span<char> bytes) const {
  return checked([&] { return read(descriptor_, bytes.data(), bytes.size()); });
}

int64_t File::writeSome(std::string_view bytes) const {
  return checked([&] { return write(descriptor_, bytes.data(), bytes.size()); });
}

void File::clear() const {
  checked([&] { return ftruncate(descriptor_, 0); });
}

void File::flushToDisk() const {
  checked([&] { return fsync(descriptor_); });
}

bool File::lock(bool waits) const { return flock(descriptor_, waits ? LOCK_EX : LOCK_EX | LOCK_NB) == 0; }

void* File::map(size_t bytes) const {
  void* address = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (address == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  return address;
}

void File::unmap(void* address, size_t bytes) noexcept { munmap(address, bytes); }

void File::checkWritable(const fs::path& path) {
  checked([&] { return access(path.c_str(), W_OK); });
}

int openUnnamed(std::string_view contents) {
  const int unnamed = createUnnamed();
  if (unnamed >= 0 && pwrite(unnamed, contents.data(), contents.size(), 0) == std::ssize(contents))
    return unnamed;
  const std::string reason = std::generic_category().message(errno);
  if (unnamed >= 0) close(unnamed);
  throw Error("cannot create a file in memory: {}", reason);
}

std::string pathOf(int unnamed) { return fmt::format("{}/{}", descriptorFolder, unnamed); }
void closeUnnamed(int unnamed) noexcept { close(unnamed); }

}  // namespace trestle::os
