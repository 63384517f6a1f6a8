#pragma once

#include <cstring>
#include <string_view>

#include "graph/error.h"

namespace trestle {

/// Takes little-endian fields from the front of a file's bytes. Throws `complaint`, which must outlive it, at
/// their end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes, uint64_t skipped = 0,
                      std::string_view complaint = "it is cut short or damaged")
      : rest_(bytes), complaint_(complaint) {
    take(skipped);
  }

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count, size_t each = 1) {
    if (count > rest_.size() / each) throw InputError("{}", complaint_);
    const std::string_view taken = rest_.substr(0, count * each);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <class T>
  T number() {
    T value{};
    const std::string_view bytes = take(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

 private:
  std::string_view rest_;
  std::string_view complaint_;
};

}  // namespace trestle
