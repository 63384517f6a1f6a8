// Models by name: the cache that Hugging Face's own clients keep, and downloads into it.
#pragma once

#include "convert/convert.h"
#include "convert/http.h"
#include "convert/model_files.h"

namespace trestle {

class PartialFile;

/// "OWNER/NAME", unless it ends as the name of a model's file does.
bool isHubName(const std::string& text);
/// "OWNER/NAME/FILE", unless there is a file or folder OWNER.
bool isHubFile(const std::string& text);

/// One revision of a model: the cache's main, or else the hub's. The HF_* variables say where both are.
class HubModel final : public ModelFiles {
 public:
  HubModel(const std::string& name, DownloadWatcher watcher);

  /// Asks the hub only about a file that the cache knows nothing of. If the hub gives no answer, the file is
  /// not found, and it is not asked again.
  std::optional<std::filesystem::path> find(const std::string& file) override;
  [[noreturn]] void throwMissing(const std::string& file, const std::string& remedy) const override;
  /// Says so if a file was left out for want of an answer.
  void warnOfGaps() const;

 private:
  /// Nothing if the hub gave no answer.
  std::optional<HttpReply> ask(const std::string& file);
  HttpReply follow(const std::string& file, HttpRequest request) const;
  void fixCommit(const HttpReply& reply);
  /// `size` is that of the whole, or 0 if it is not known.
  void fetchRest(const std::string& file, int64_t size, PartialFile& partial) const;
  void download(const std::string& file, const HttpReply& head, const std::filesystem::path& blob) const;

  DownloadWatcher watcher_;
  std::filesystem::path cache_;
  std::string endpoint_;
  bool offline_;
  /// Empty until it is known.
  std::string commit_;
  /// Why the hub gave no answer, and the status if it refused.
  std::string trouble_;
  int64_t refusal_ = 0;
  std::vector<std::string> gaps_;
};

}  // namespace trestle
