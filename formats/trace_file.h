// Timelines in the Trace Event format, the JSON that Perfetto and chrome://tracing open.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace trestle {

struct TraceSlice {
  std::string name;
  /// The row that it is drawn in. The slices of a row must not overlap.
  std::string track;
  int64_t startNanoseconds = 0;
  int64_t nanoseconds = 0;
  std::map<std::string, std::string> details;
};

void writeTrace(const std::filesystem::path& path, const std::string& title,
                const std::vector<TraceSlice>& slices);

}  // namespace trestle
