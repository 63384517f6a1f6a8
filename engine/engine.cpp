#include "engine/engine.h"

#include <algorithm>

#include "engine/context.h"
#include "graph/error.h"

namespace trestle {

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

Context* Engine::open(const std::string& name) {
  Entry& entry = entries_.at(name);
  if (entry.context == nullptr && entry.failure.empty()) {
    try {
      entry.context = entry.provider.create().release();
      entry.context->name = name;
    } catch (const std::exception& error) {
      entry.failure = error.what();
    }
  }
  return entry.context;
}

std::vector<std::string> Engine::namesByRank() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& entry : entries_) names.push_back(entry.first);
  std::ranges::stable_sort(names, std::greater(),
                           [&](const std::string& name) { return entries_.at(name).provider.rank; });
  return names;
}

Context& Engine::getRegisteredContext(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  std::string problem = fmt::format("there is no engine '{}'", name);
  if (entries_.contains(name)) {
    if (Context* context = open(name)) return *context;
    problem = fmt::format("the engine '{}' is not available: {}", name, entries_.at(name).failure);
  } else if (name == "auto" || name == "gpu") {
    problem = name == "gpu" ? "no GPU engine is available" : "no engine is available";
    for (const std::string& candidate : namesByRank()) {
      const Entry& entry = entries_.at(candidate);
      if (entry.provider.rank == 0 || (name == "gpu" && !entry.provider.gpu)) continue;
      if (Context* context = open(candidate)) return *context;
      problem += fmt::format(" ({}: {})", candidate, entry.failure);
    }
  }
  std::vector<std::string> present = namesByRank();
  std::erase_if(present, [&](const std::string& candidate) { return open(candidate) == nullptr; });
  throw InputError("{}; the engines present are: {}", problem, join(present));
}

std::vector<Engine::Status> Engine::list() {
  const std::scoped_lock lock(mutex_);
  std::vector<Status> statuses;
  for (const std::string& name : namesByRank()) {
    const Context* context = open(name);
    statuses.push_back(
        {name, context != nullptr, context != nullptr ? context->detail() : entries_.at(name).failure});
  }
  return statuses;
}

}  // namespace trestle
