#include "formats/trace_file.h"

#include <nlohmann/json.hpp>
#include <ostream>

#include "formats/file.h"

namespace trestle {

void writeTrace(const std::filesystem::path& path, const std::string& title,
                const std::vector<TraceSlice>& slices) {
  using nlohmann::json;
  json events = json::array();
  const auto add = [&](const char* phase, const std::string& name, size_t thread,
                       const json& arguments) -> json& {
    return events.emplace_back(
        json{{"ph", phase}, {"name", name}, {"pid", 1}, {"tid", thread}, {"args", arguments}});
  };
  add("M", "process_name", 1, {{"name", title}});
  std::map<std::string, size_t> threads;
  for (const TraceSlice& slice : slices) {
    const auto [thread, isNew] = threads.try_emplace(slice.track, threads.size() + 1);
    if (isNew) add("M", "thread_name", thread->second, {{"name", slice.track}});
    json& event = add("X", slice.name, thread->second, slice.details);
    event["ts"] = static_cast<double>(slice.startNanoseconds) / 1e3;
    event["dur"] = static_cast<double>(slice.nanoseconds) / 1e3;
  }
  const json trace{{"displayTimeUnit", "ns"}, {"traceEvents", events}};
  writeAtomically(path, [&](std::ostream& out) {
    out << trace.dump(-1, ' ', false, json::error_handler_t::replace) << '\n';
  });
}

}  // namespace trestle
