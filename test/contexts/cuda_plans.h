// Plans for an H100, and compiles their kernels, with no GPU.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <set>
#include <thread>

#include "contexts/codegen/dialect.h"
#include "contexts/cuda/compiler.h"
#include "contexts/cuda/rules.h"
#include "engine/engine.h"
#include "engine/planner/schedule.h"
#include "graph/error.h"

namespace trestle::test {

inline const codegen::Target target{
    .cluster = 16, .largestShared = 227 << 10, .warpgroups = true, .fp8 = true};

/// An engine that claims what `cuda` does.
inline std::string planningEngine() {
  struct Planning final : Context {
    Planning() { cuda::addRules(*this, target); }
    std::string detail() const override { return "for plans only"; }
    bool isConcurrent() const override { return true; }
  };
  static const bool registered =
      Engine::Global().registerContext("cuda_plans", {[] { return std::make_unique<Planning>(); }});
  return registered ? "cuda_plans" : "";
}

/// Program texts, by the name of their routine.
using Programs = std::map<std::string, std::set<std::string>>;

inline void collect(const Program& program, bool deterministic, Programs& programs) {
  const Schedules schedules = makeSchedules(program);
  for (const Schedule* schedule : {&schedules.step, &schedules.prologue}) {
    for (const Task& task : schedule->tasks) {
      for (const codegen::Routine& routine : cuda::routinesFor(task.call, target, deterministic)) {
        for (const codegen::Source& step : routine.steps)
          programs[routine.name].insert(programText(codegen::cudaPrelude, routine, step));
      }
    }
  }
}

/// Some kernels are made only for the cards that have their instructions.
inline int nearestFor(const std::string& text, int architecture) {
  const auto has = [&](const char* word) { return text.find(word) != std::string::npos; };
  if (has("wgmma")) return 90;
  if (has("barrier.cluster")) return std::max(architecture, 90);
  if (text.find("f8e", text.find("\nKERNEL {")) != std::string::npos) return std::max(architecture, 89);
  return has("mma.sync") || has("cp.async") ? std::max(architecture, 80) : architecture;
}

/// Up to `most` of each routine's programs, taking the architectures in turn.
inline void expectToCompile(const Programs& programs, size_t most) {
  std::vector<const std::string*> chosen;
  for (const auto& [name, texts] : programs) {
    size_t number = 0;
    for (const std::string& text : texts) {
      if (number++ % ((texts.size() - 1) / most + 1) == 0) chosen.push_back(&text);
    }
  }
  const std::vector<int> architectures{TRESTLE_CUDA_ARCHITECTURES};
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> workers(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (size_t i = next++; i < chosen.size(); i = next++) {
        try {
          const int architecture = nearestFor(*chosen[i], architectures[i % architectures.size()]);
          EXPECT_TRUE(cuda::compileCached(*chosen[i], architecture).starts_with("\177ELF"));
        } catch (const Error& error) {
          ADD_FAILURE() << error.what() << *chosen[i];
        }
      }
    });
  }
}

}  // namespace trestle::test
