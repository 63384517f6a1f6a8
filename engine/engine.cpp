#include "engine/engine.h"

#include <algorithm>
#include <charconv>

#include "engine/context.h"
#include "engine/plugin/loader.h"
#include "engine/ranks.h"
#include "graph/error.h"

namespace trestle {
namespace {

std::string deviceName(const std::string& engine, int number) {
  return number == 0 ? engine : fmt::format("{}:{}", engine, number);
}

/// "opencl:1" as its parts. Anything else is the first device of an engine of that name.
std::pair<std::string, int> parseDeviceName(const std::string& name) {
  const size_t colon = name.find(':');
  if (colon == std::string::npos) return {name, 0};
  uint16_t number = 0;
  const auto [end, failure] = std::from_chars(name.data() + colon + 1, name.data() + name.size(), number);
  if (failure != std::errc() || end != name.data() + name.size()) return {name, 0};
  return {name.substr(0, colon), number};
}

}  // namespace

Engine& Engine::Global() {
  // Never destroyed: a model in a static variable may outlive it, and device libraries shut down on their
  // own.
  static auto* const engine = new Engine;
  return *engine;
}

bool Engine::registerContext(const std::string& name, Provider provider) {
  const std::scoped_lock lock(mutex_);
  if (name == "auto" || name == "gpu" || !entries_.emplace(name, Entry{std::move(provider)}).second) {
    throw InputError("the engine name '{}' is taken", name);
  }
  return true;
}

void Engine::registerContext(const std::filesystem::path& library) {
  const std::scoped_lock lock(mutex_);
  // Absolute, so that the system's loader does not search for a bare name.
  std::error_code ignored;
  const auto [entry, isNew] = plugins_.try_emplace(weakly_canonical(absolute(library, ignored), ignored));
  try {
    if (isNew) loadPlugin(*this, entry->first);
  } catch (const Error& error) {
    entry->second = error.what();
  }
  if (!entry->second.empty())
    throw InputError("the plugin {} was not loaded: {}", library.string(), entry->second);
}

void Engine::discoverPlugins() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(discovered_, true)) return;
  for (const std::filesystem::path& library : findPlugins()) {
    try {
      registerContext(library);
    } catch (const InputError& problem) {
      warn(problem.what());
    }
  }
}

const Engine::Device& Engine::open(const std::string& name, int number) {
  Entry& entry = entries_.at(name);
  const auto [found, isNew] = entry.devices.try_emplace(number);
  Device& device = found->second;
  if (!isNew) return device;
  try {
    if (number > 0) {
      const Device& first = open(name);
      if (first.context == nullptr) throw Error("{}", first.failure);
      if (number >= first.context->deviceCount())
        throw Error("its devices are numbered from 0 to {}", first.context->deviceCount() - 1);
    }
    const auto create = [&](int which) {
      return (which == 0 ? entry.provider.create() : entry.provider.createOther(which)).release();
    };
    // Each rank numbers the GPUs from its own.
    if (number == 0) {
      Context* first = create(0);
      if (Ranks::areLaunched() && first->isGpu() && first->deviceCount() > 1)
        entry.firstDevice = Ranks::world().localRank() % first->deviceCount();
      device.context = entry.firstDevice == 0 ? first : create(entry.firstDevice);
    } else {
      device.context = create((entry.firstDevice + number) % open(name).context->deviceCount());
    }
    device.context->name = deviceName(name, number);
  } catch (const std::exception& error) {
    device.failure = error.what();
  }
  return device;
}

std::vector<std::string> Engine::namesByRank() const {
  std::vector<std::string> names;
  for (const auto& entry : entries_) names.push_back(entry.first);
  std::ranges::stable_sort(names, std::greater(),
                           [&](const std::string& name) { return entries_.at(name).provider.rank; });
  return names;
}

Context* Engine::choose(bool onlyGpu, std::string& problem) {
  problem = onlyGpu ? "no GPU engine is available" : "no engine is available";
  for (const std::string& name : namesByRank()) {
    const Provider& provider = entries_.at(name).provider;
    if (provider.rank == 0 || (onlyGpu && !provider.gpu)) continue;
    const Device& device = open(name);
    if (device.context != nullptr && (!provider.gpu || device.context->isGpu())) return device.context;
    if (device.context == nullptr) problem += fmt::format(" ({}: {})", name, device.failure);
  }
  return nullptr;
}

Context& Engine::getRegisteredContext(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto [engine, number] = parseDeviceName(name);
  if (!entries_.contains(engine)) discoverPlugins();
  std::string problem;
  if (entries_.contains(engine)) {
    const Device& device = open(engine, number);
    if (device.context != nullptr) return *device.context;
    problem = fmt::format("the engine '{}' is not available: {}", name, device.failure);
  } else if (name != "auto" && name != "gpu") {
    problem = fmt::format("there is no engine '{}'", name);
  } else if (Context* context = choose(name == "gpu", problem)) {
    return *context;
  }
  std::vector<std::string> present;
  for (const Status& status : list()) {
    if (status.available) present.push_back(status.name);
  }
  throw InputError("{}; the engines present are: {}", problem, join(present));
}

std::vector<Engine::Status> Engine::list() {
  const std::scoped_lock lock(mutex_);
  discoverPlugins();
  std::vector<Status> statuses;
  for (const std::string& name : namesByRank()) {
    const Context* first = open(name).context;
    for (int number = 0; number < (first != nullptr ? first->deviceCount() : 1); ++number) {
      const auto& [context, failure] = open(name, number);
      statuses.push_back(
          {deviceName(name, number), context != nullptr, context != nullptr ? context->detail() : failure});
    }
  }
  for (const auto& [library, failure] : plugins_) {
    if (!failure.empty()) statuses.push_back({library.filename().string(), false, failure});
  }
  return statuses;
}

}  // namespace trestle
