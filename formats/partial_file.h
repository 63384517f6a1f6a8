// A file that may take several runs to write. It is defined in file.cpp, with the other ways to write one.
#pragma once

#include <memory>

#include "formats/file.h"

namespace trestle {

/// What has been written lies beside the target until it is complete, and outlives the process.
class PartialFile {
 public:
  /// Waits while another process has it open. That one may complete the target meanwhile.
  explicit PartialFile(const std::filesystem::path& target);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  /// Removes it if it is empty.
  ~PartialFile();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  /// Makes it the target.
  void complete();

 private:
  struct Handle;

  std::filesystem::path target_;
  std::filesystem::path path_;
  std::unique_ptr<Handle> handle_;
  int64_t size_ = 0;
};

}  // namespace trestle
