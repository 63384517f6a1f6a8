// TensorBoard's event files: checksummed records, each an Event message in protobuf's encoding.
#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <string>

namespace trestle {

class EventFile {
 public:
  struct Point {
    /// The curve's name, such as "train/loss".
    std::string tag;
    double value = 0;
  };

  /// Creates the folder if need be, and in it a file that readers take after those that are there.
  explicit EventFile(const std::filesystem::path& folder);

  /// Has readers drop what earlier files hold from this step on.
  void startAt(int64_t step);
  void add(int64_t step, std::span<const Point> points);
  /// Throws Error if anything could not be written.
  void flush();

  const std::filesystem::path& path() const { return path_; }
  /// Whether the folder already had an event file with more than a header.
  bool followsOthers() const { return followsOthers_; }

 private:
  void writeEvent(int64_t step, const std::string& content);

  std::filesystem::path path_;
  std::ofstream out_;
  bool followsOthers_ = false;
};

}  // namespace trestle
