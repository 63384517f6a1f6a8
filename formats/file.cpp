#include "formats/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <optional>

#include "formats/partial_file.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

std::string lastError() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (valid()) close(number_);
  }

  bool valid() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

InputError cannotRead(const fs::path& path, const std::string& reason) {
  return InputError("cannot read '{}': {}", path.string(), reason);
}

template <class E = InputError>
E cannotWrite(const fs::path& path, const std::string& reason) {
  return E("cannot write '{}': {}", path.string(), reason);
}

struct stat inspect(const Descriptor& file, const fs::path& path) {
  struct stat status{};
  if (!file.valid() || fstat(file.number(), &status) != 0) throw cannotRead(path, lastError());
  if (S_ISDIR(status.st_mode)) throw cannotRead(path, "it is a folder, not a file");
  return status;
}

/// The status of a file about to be written, which may not exist yet.
fs::file_status inspectTarget(const fs::path& path) {
  std::error_code failure;
  const fs::file_status status = fs::status(path, failure);
  if (!fs::status_known(status)) throw cannotWrite(path, failure.message());
  if (fs::is_directory(status) || !path.has_filename())
    throw cannotWrite(path, "give a file's name, not a folder");
  if (fs::exists(status) && access(path.c_str(), W_OK) != 0) throw cannotWrite(path, lastError());
  return status;
}

constexpr std::string_view draftPrefix = ".trestle-";

/// A new file beside the one that `path` leads to. It is removed unless it is committed, and locked until
/// then.
class Draft {
 public:
  explicit Draft(const fs::path& path) : path_(path), target_(path) {
    // Not fs::canonical, as the last link may point at nothing yet. inspectTarget has ruled out a loop.
    while (fs::is_symlink(target_)) target_ = target_.parent_path() / fs::read_symlink(target_);
    static std::atomic<int64_t> counter = 0;
    while (true) {
      draft_ = target_.parent_path() / fmt::format("{}{}-{}.tmp", draftPrefix, getpid(), counter++);
      if (const Descriptor& file = file_.emplace(draft_, O_WRONLY | O_CREAT | O_EXCL); file.valid()) {
        flock(file.number(), LOCK_EX);
        if (inspect(file, draft_).st_nlink > 0) return;
        continue;  // Another process took it for abandoned before it was locked.
      }
      if (errno == ENOENT) throw cannotWrite(path, "its folder does not exist");
      if (errno != EEXIST) throw cannotWrite(path, lastError());
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!draft_.empty()) unlink(draft_.c_str());
  }

  const fs::path& path() const { return draft_; }

  void commit() {
    if (!file_ || fsync(file_->number()) != 0 || rename(draft_.c_str(), target_.c_str()) != 0) {
      throw cannotWrite<Error>(path_, lastError());
    }
    draft_.clear();
  }

 private:
  fs::path path_;
  fs::path target_;
  fs::path draft_;
  std::optional<Descriptor> file_;
};

/// Those that no process has locked were left by one that was killed.
void removeAbandonedDrafts(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.filename().string().starts_with(draftPrefix) || entry.extension() != ".tmp") continue;
    const Descriptor file(entry, O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
    if (file.valid() && flock(file.number(), LOCK_EX | LOCK_NB) == 0) unlink(entry.c_str());
  }
}

void writeStream(const fs::path& file, const fs::path& shown,
                 const std::function<void(std::ostream&)>& write) {
  std::ofstream out;
  out.imbue(std::locale::classic());
  out.open(file, std::ios::binary);
  if (out) write(out);
  out.close();
  if (!out) throw cannotWrite<Error>(shown, lastError());
}

}  // namespace

std::string readFile(const fs::path& path, int64_t limit) {
  const Descriptor file(path, O_RDONLY);
  const int64_t size = inspect(file, path).st_size;
  // One byte more than a file should have shows where it ends, with no second call. A pipe has no size.
  std::string text;
  for (int64_t filled = 0; std::max(size, filled) <= limit;) {
    if (filled == std::ssize(text)) text.resize(filled == 0 ? size + 1 : filled + 65536);
    const ssize_t count = read(file.number(), &text[filled], text.size() - filled);
    if (count < 0 && errno != EINTR) throw cannotRead(path, lastError());
    filled += std::max<ssize_t>(count, 0);
    if (count == 0 || (count > 0 && filled == size)) {
      text.resize(filled);
      return text;
    }
  }
  throw cannotRead(path, fmt::format("it is larger than the limit of {} bytes", limit));
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for a writer.
  const struct stat status = inspect(file, path);
  if (!S_ISREG(status.st_mode)) throw cannotRead(path, "it is a pipe or a device; save it as a file first");
  if (status.st_size == 0) return;
  size_ = status.st_size;
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address_ == MAP_FAILED) throw cannotRead(path, lastError());
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
}

MemoryFile::MemoryFile(std::string_view text) : descriptor_(memfd_create("trestle", MFD_CLOEXEC)) {
  if (descriptor_ >= 0 && write(descriptor_, text.data(), text.size()) == std::ssize(text)) return;
  const std::string reason = lastError();
  if (descriptor_ >= 0) close(descriptor_);
  throw Error("cannot create a file in memory: {}", reason);
}

MemoryFile::~MemoryFile() { close(descriptor_); }

std::string MemoryFile::path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

struct PartialFile::Handle : Descriptor {
  using Descriptor::Descriptor;
};

PartialFile::PartialFile(const fs::path& target) : target_(target), path_(target.string() + ".partial") {
  while (true) {
    handle_ = std::make_unique<Handle>(path_, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW);
    if (!handle_->valid()) throw cannotWrite(path_, lastError());
    flock(handle_->number(), LOCK_EX);
    const struct stat own = inspect(*handle_, path_);
    size_ = own.st_size;
    // The process that had the lock may have completed it or removed it.
    if (struct stat named{}; stat(path_.c_str(), &named) == 0 && named.st_ino == own.st_ino) return;
  }
}

PartialFile::~PartialFile() {
  if (handle_ && size_ == 0) unlink(path_.c_str());
}

void PartialFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(handle_->number(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw cannotWrite<Error>(path_, lastError());
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void PartialFile::clear() {
  if (ftruncate(handle_->number(), 0) != 0) throw cannotWrite<Error>(path_, lastError());
  size_ = 0;
}

void PartialFile::complete() {
  if (fsync(handle_->number()) != 0 || rename(path_.c_str(), target_.c_str()) != 0)
    throw cannotWrite<Error>(target_, lastError());
  handle_.reset();
}

void writeAtomically(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  const fs::file_status old = inspectTarget(path);
  if (fs::is_other(old)) {
    writeStream(path, path, write);
    return;
  }
  Draft draft(path);
  std::error_code ignored;  // Some file systems have no permissions to keep.
  if (fs::exists(old)) fs::permissions(draft.path(), old.permissions(), ignored);
  writeStream(draft.path(), path, write);
  draft.commit();
}

void checkWritable(const fs::path& path) {
  if (fs::is_other(inspectTarget(path))) return;
  const Draft trial(path);
  removeAbandonedDrafts(fs::absolute(trial.path()).parent_path());
}

void writeBytes(std::ostream& out, std::span<const std::byte> bytes) {
  out.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

}  // namespace trestle
