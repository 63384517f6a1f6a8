#include "formats/file.h"

#include <atomic>
#include <cerrno>
#include <fstream>

#include "engine/system.h"
#include "formats/description.h"
#include "formats/partial_file.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using Use = os::File::Use;

InputError cannotRead(const fs::path& path, const std::string& reason) {
  return InputError("cannot read '{}': {}", path.string(), reason);
}

template <class E = InputError>
E cannotWrite(const fs::path& path, const std::string& reason) {
  return E("cannot write '{}': {}", path.string(), reason);
}

/// Returns `action()`. If the system refuses, throws what `complain` makes of its reason.
auto reporting(const auto& complain, const fs::path& path, const auto& action) {
  try {
    return action();
  } catch (const std::system_error& failure) {
    throw complain(path, failure.code().message());
  }
}

os::File::Status inspect(const os::File& file, const fs::path& path) {
  const os::File::Status status = file.status();
  if (status.isFolder) throw cannotRead(path, "it is a folder, not a file");
  return status;
}

/// The status of a file about to be written, which may not exist yet.
fs::file_status inspectTarget(const fs::path& path) {
  std::error_code failure;
  const fs::file_status status = fs::status(path, failure);
  if (!fs::status_known(status)) throw cannotWrite(path, failure.message());
  if (fs::is_directory(status) || !path.has_filename())
    throw cannotWrite(path, "give a file's name, not a folder");
  if (fs::exists(status)) reporting(cannotWrite<>, path, [&] { os::File::checkWritable(path); });
  return status;
}

void removeIfPossible(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

void replace(const fs::path& target, const os::File& file, const fs::path& path) {
  file.flushToDisk();
  fs::rename(path, target);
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
      draft_ = target_.parent_path() / fmt::format("{}{}-{}.tmp", draftPrefix, os::processId(), counter++);
      try {
        file_ = std::make_unique<os::File>(draft_, Use::create);
        file_->lock(true);
        // Another process may have taken it for abandoned before it was locked.
        if (file_->isAt(draft_)) return;
      } catch (const std::system_error& failure) {
        if (failure.code() == std::errc::no_such_file_or_directory)
          throw cannotWrite(path, "its folder does not exist");
        if (failure.code() != std::errc::file_exists) throw cannotWrite(path, failure.code().message());
      }
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!draft_.empty()) removeIfPossible(draft_);
  }

  const fs::path& path() const { return draft_; }

  void commit() {
    reporting(cannotWrite<Error>, path_, [&] { replace(target_, *file_, draft_); });
    draft_.clear();
  }

 private:
  fs::path path_;
  fs::path target_;
  fs::path draft_;
  std::unique_ptr<os::File> file_;
};

/// Those that no process has locked were left by one that was killed.
void removeAbandonedDrafts(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(folder, ignored)) {
    if (!entry.filename().string().starts_with(draftPrefix) || entry.extension() != ".tmp") continue;
    try {
      if (const os::File file(entry, Use::lock); file.lock(false)) removeIfPossible(entry);
    } catch (const std::system_error&) {
      continue;  // It is gone, or someone else's.
    }
  }
}

void writeStream(const fs::path& file, const fs::path& shown,
                 const std::function<void(std::ostream&)>& write) {
  std::ofstream out;
  out.imbue(std::locale::classic());
  out.open(file, std::ios::binary);
  if (out) write(out);
  out.close();
  if (!out) throw cannotWrite<Error>(shown, std::generic_category().message(errno));
}

}  // namespace

std::string endingOf(const fs::path& path) { return toLower(path.extension().string()); }

std::string readFile(const fs::path& path, int64_t limit) {
  return reporting(cannotRead, path, [&] {
    const os::File file(path, Use::read);
    const int64_t size = inspect(file, path).size;
    // One byte more than a file should have shows where it ends, with no second call. A pipe has no size.
    std::string text;
    if (size <= limit) os::reserve(text, size + 1);
    for (int64_t filled = 0; std::max(size, filled) <= limit;) {
      if (filled == std::ssize(text)) text.resize(filled == 0 ? size + 1 : filled + 65536);
      const int64_t count = file.readSome(std::span(text).subspan(filled));
      filled += count;
      if (count == 0 || filled == size) {
        text.resize(filled);
        return text;
      }
    }
    throw cannotRead(path, fmt::format("it is larger than the limit of {} bytes", limit));
  });
}

MappedFile::MappedFile(const fs::path& path) {
  reporting(cannotRead, path, [&] {
    const os::File file(path, Use::map);
    const os::File::Status status = inspect(file, path);
    if (!status.isRegular) throw cannotRead(path, "it is a pipe or a device; save it as a file first");
    size_ = status.size;
    if (size_ > 0) address_ = file.map(size_);
  });
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) os::File::unmap(address_, size_);
}

MemoryFile::MemoryFile(std::string_view text) : descriptor_(os::openUnnamed(text)) {}
MemoryFile::~MemoryFile() { os::closeUnnamed(descriptor_); }
std::string MemoryFile::path() const { return os::pathOf(descriptor_); }

struct PartialFile::Handle : os::File {
  using File::File;
};

PartialFile::PartialFile(const fs::path& target) : target_(target), path_(target.string() + ".partial") {
  reporting(cannotWrite<>, path_, [&] {
    // The process that had the lock may have completed it or removed it.
    while (!handle_ || !handle_->isAt(path_)) {
      handle_ = std::make_unique<Handle>(path_, Use::append);
      handle_->lock(true);
    }
    size_ = handle_->status().size;
  });
}

PartialFile::~PartialFile() {
  if (handle_ && size_ == 0) removeIfPossible(path_);
}

void PartialFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const int64_t count = reporting(cannotWrite<Error>, path_, [&] { return handle_->writeSome(bytes); });
    size_ += count;
    bytes.remove_prefix(count);
  }
}

void PartialFile::clear() {
  reporting(cannotWrite<Error>, path_, [&] { handle_->clear(); });
  size_ = 0;
}

void PartialFile::complete() {
  reporting(cannotWrite<Error>, target_, [&] { replace(target_, *handle_, path_); });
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
