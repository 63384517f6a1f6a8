// GGUF, the files of llama.cpp: typed settings, and then tensors in floats or in quantised blocks.
#pragma once

#include <optional>
#include <variant>

#include "formats/mapped_safetensors.h"

namespace trestle {

/// A type of tensor that we read and write.
struct GgufType {
  std::string_view name;
  uint32_t code;
  /// For general.file_type, if most of a file is of this type.
  uint32_t fileType;
  DType dtype;
  Quantization quantization = Quantization::none;

  /// Of this many numbers, which fill whole blocks.
  int64_t bytes(int64_t count) const;
};

/// In upper or lower case. Throws InputError that lists the types.
const GgufType& ggufType(std::string_view name);
const GgufType& ggufType(DType dtype, Quantization quantization = Quantization::none);

/// A mapped file of version 2 or 3. Everything here throws InputError without naming the file.
class GgufFile {
 public:
  /// Checks the whole header, and touches no tensor.
  explicit GgufFile(std::shared_ptr<const MappedFile> file);

  bool has(const std::string& key) const { return values_.contains(key); }
  /// "KEY = VALUE: PROBLEM".
  InputError error(const std::string& key, std::string_view problem) const;

  // Without a fallback, a missing key is an error. Texts are valid UTF-8, and point into the file.
  int64_t integer(const std::string& key, int64_t least, int64_t most,
                  std::optional<int64_t> fallback = {}) const;
  /// An f32 gives the shortest decimal that rounds to it, so that 1e-5 is still that.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string_view text(const std::string& key, std::optional<std::string_view> fallback = {}) const;
  std::vector<std::string_view> texts(const std::string& key, int64_t mostEntries) const;
  std::vector<int64_t> integers(const std::string& key, int64_t entries) const;

  /// Their shapes are row-major, which is the reverse of the file's order.
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

 private:
  std::shared_ptr<const MappedFile> file_;
  /// Each starts with its type.
  std::map<std::string_view, std::string_view> values_;
  std::map<std::string, StoredTensor> tensors_;
};

class GgufWriter {
 public:
  using Value =
      std::variant<uint32_t, float, bool, std::string, std::vector<std::string>, std::vector<int32_t>>;
  using Source = std::function<std::vector<std::byte>()>;

  void set(std::string_view key, const Value& value);
  /// `source` is called when the tensor's turn comes, so only one is in memory at a time.
  void add(std::string_view name, const Dims& shape, const GgufType& type, Source source);
  /// Version 3, atomically.
  void write(const std::filesystem::path& path) const;

 private:
  uint64_t keyCount_ = 0;
  std::string values_;
  std::string entries_;
  uint64_t offset_ = 0;
  std::vector<std::pair<int64_t, Source>> sources_;
};

}  // namespace trestle
