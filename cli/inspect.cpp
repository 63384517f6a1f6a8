// The commands that describe: summary, bench and engines.
#include "model/inspect.h"
#include "engine/system.h"

#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "engine/engine.h"
#include "engine/ranks.h"
#include "formats/file.h"
#include "formats/trace_file.h"

namespace trestle::cli {
namespace {

void printProfile(const std::vector<Plan::Timing>& profile) {
  double total = 0;
  for (const Plan::Timing& timing : profile) total += timing.seconds;
  std::vector<std::vector<std::string>> rows{{"us", "share", "engine", "kernel", "layers"}};
  for (const Plan::Timing& timing : profile) {
    constexpr size_t widest = 60;
    const std::string layers = timing.layers.size() > widest
                                   ? timing.layers.substr(0, timing.layers.rfind(", ", widest)) + ", ..."
                                   : timing.layers;
    rows.push_back({fmt::format("{:.1f}", timing.seconds * 1e6),
                    fmt::format("{:.1f}%", 100 * timing.seconds / total), timing.engine, timing.kernel,
                    layers});
  }
  printTable("rrlll", rows);
}

/// Kernels are timed one at a time, so here each starts where the one before it ends.
std::vector<TraceSlice> timeline(const std::vector<Plan::Timing>& profile) {
  std::vector<TraceSlice> slices;
  int64_t start = 0;
  for (const Plan::Timing& timing : profile) {
    slices.push_back({timing.kernel,
                      timing.engine,
                      start,
                      std::llround(timing.seconds * 1e9),
                      {{"layers", timing.layers}}});
    start += slices.back().nanoseconds + 1;  // A reader that rounds must not see two overlap.
  }
  return slices;
}

void checkTracePath(const std::filesystem::path& path) {
  if (endingOf(path) != ".json" && std::filesystem::is_regular_file(path))
    throw InputError("--trace would replace {}, which is not a .json file; choose another name",
                     path.string());
  checkWritable(path);
}

}  // namespace

void summary(const Options& options) {
  const Summary summary = summarize(*openModel(options));
  if (options.dot) {
    print(toDot(summary));
    return;
  }
  Json layers = Json::array();
  std::vector<std::vector<std::string>> rows{{"layer", "type", "engine", "output", "parameters"}};
  for (const Summary::Row& row : summary.layers) {
    rows.push_back({row.name, row.type, row.engine, toColonString(row.shape), grouped(row.parameters)});
    layers.push_back({{"name", row.name},
                      {"type", row.type},
                      {"engine", row.engine},
                      {"shape", std::vector(row.shape.begin(), row.shape.end())},
                      {"parameters", row.parameters}});
  }
  if (options.json) {
    printJson({{"parameters", summary.parameters},
               {"trainable_parameters", summary.trainable},
               {"layers", layers},
               {"memory_bytes", summary.memoryBytes}});
    return;
  }
  printTable("llllr", rows);
  print(
      fmt::format("\n{} parameters, {} trainable", grouped(summary.parameters), grouped(summary.trainable)));
  print(fmt::format("{:.1f} MiB planned for {}", mebibytes(summary.memoryBytes),
                    summary.training ? "a training step" : "inference"));
}

void bench(const Options& options) {
  const bool traces = !options.trace.empty();
  if (traces) checkTracePath(options.trace);
  const Benchmark result =
      benchmark(*openModel(options), !options.inference, options.profile || traces, options.seconds);
  if (traces && Ranks::world().rank() == 0)
    writeTrace(options.trace, options.model, timeline(result.profile));
  // A device's libraries hide what they hold, so there the figure is the plan's own.
  const double peak = mebibytes(result.onHost ? os::peakResidentBytes() : result.memoryBytes);
  if (options.json) {
    Json line{{"step_ms", result.stepSeconds * 1e3},
              {"setup_s", result.setupSeconds},
              {"peak_mib", peak},
              {"kernels", result.kernels}};
    if (result.collectives > 0) {
      line.update({{"ranks", Ranks::world().size()},
                   {"collectives", result.collectives},
                   {"exchanged_mib", mebibytes(result.exchangedBytes)}});
    }
    for (const Plan::Timing& timing : result.profile) {
      line["profile"].push_back({{"kernel", timing.kernel},
                                 {"engine", timing.engine},
                                 {"layers", split(timing.layers, ',')},
                                 {"us", timing.seconds * 1e6}});
    }
    printJson(line);
    return;
  }
  if (options.profile) printProfile(result.profile);
  print(fmt::format("{:.4g} ms per step, {} kernels, {:.2f} s to set up, {:.1f} MiB at peak",
                    result.stepSeconds * 1e3, result.kernels, result.setupSeconds, peak));
  if (result.collectives > 0) {
    print(fmt::format("{} collectives of {:.1f} MiB in all", result.collectives,
                      mebibytes(result.exchangedBytes)));
  }
}

void engines(const Options& options) {
  std::vector<std::vector<std::string>> rows{{"engine", "available", "detail"}};
  for (const Engine::Status& status : Engine::Global().list()) {
    rows.push_back({status.name, status.available ? "yes" : "no", status.detail});
    if (options.json)
      printJson({{"name", status.name}, {"available", status.available}, {"detail", status.detail}});
  }
  if (!options.json) printTable("lll", rows);
}

}  // namespace trestle::cli
