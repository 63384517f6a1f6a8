// Plans for an H100 and for other cards, and compiles their kernels, with no GPU.
#pragma once

#include <elf.h>
#include <gtest/gtest.h>

#include <atomic>
#include <set>
#include <span>
#include <thread>

#include "contexts/codegen/dialect.h"
#include "contexts/cuda/compiler.h"
#include "contexts/cuda/device.h"
#include "contexts/cuda/rules.h"
#include "engine/engine.h"
#include "engine/planner/schedule.h"
#include "graph/error.h"

namespace trestle::test {

struct Card {
  const char* name;
  int architecture;
  int processors;
  /// For a block.
  int64_t sharedKib;

  cudaDeviceProp properties() const {
    cudaDeviceProp card{};
    card.major = architecture / 10;
    card.minor = architecture % 10;
    card.multiProcessorCount = processors;
    card.sharedMemPerBlockOptin = sharedKib << 10;
    card.clusterLaunch = architecture >= 90 ? 1 : 0;
    return card;
  }
  codegen::Target target() const { return cuda::targetOf(properties()); }
};

inline constexpr Card h100{"h100", 90, 132, 227};
inline constexpr std::array otherCards{Card{"t4", 75, 40, 64}, Card{"a100", 80, 108, 163},
                                       Card{"l4", 89, 58, 99}, Card{"rtx5090", 120, 170, 99}};
inline const codegen::Target target = h100.target();

/// An engine that claims what `cuda` does.
inline std::string planningEngine(const Card& card = h100) {
  struct Planning final : Context {
    explicit Planning(const Card& card) { cuda::addRules(*this, card.target()); }
    std::string detail() const override { return "for plans only"; }
    bool isConcurrent() const override { return true; }
  };
  static std::set<std::string> registered;
  const std::string name = fmt::format("plans_{}", card.name);
  if (registered.insert(name).second)
    Engine::Global().registerContext(name, {[=] { return std::make_unique<Planning>(card); }});
  return name;
}

inline bool isFullRun() {
  const char* full = std::getenv("TRESTLE_FULL");
  return full != nullptr && std::string_view(full) == "1";
}

/// Calls visit(routine's name, step, text) for every generated kernel that may run a part of the program.
inline void forEachKernel(const Program& program, const Card& card, bool deterministic, const auto& visit) {
  const Schedules schedules = makeSchedules(program);
  for (const Schedule* schedule : {&schedules.step, &schedules.prologue}) {
    for (const Task& task : schedule->tasks) {
      for (const codegen::Routine& routine : cuda::routinesFor(task.call, card.target(), deterministic)) {
        for (const codegen::Source& step : routine.steps)
          visit(routine.name, step, programText(codegen::cudaPrelude, routine, step));
      }
    }
  }
}

/// Program texts, by the name of their routine.
using Programs = std::map<std::string, std::set<std::string>>;

inline void collect(const Program& program, bool deterministic, Programs& programs) {
  forEachKernel(program, h100, deterministic,
                [&](const std::string& name, const codegen::Source&, const std::string& text) {
                  programs[name].insert(text);
                });
}

/// Some kernels are made only for the cards that have their instructions.
inline int nearestFor(const std::string& text, int architecture) {
  const auto has = [&](const char* word) { return text.find(word) != std::string::npos; };
  if (has("wgmma")) return 90;
  if (has("barrier.cluster")) return std::max(architecture, 90);
  if (text.find("f8e", text.find("\nKERNEL {")) != std::string::npos) return std::max(architecture, 89);
  return has("mma.sync") || has("cp.async.commit_group") ? std::max(architecture, 80) : architecture;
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

/// The bytes of shared memory that a kernel's machine code declares.
inline int64_t declaredShared(const std::string& code) {
  const auto& file = *reinterpret_cast<const Elf64_Ehdr*>(code.data());
  const std::span sections(reinterpret_cast<const Elf64_Shdr*>(&code.at(file.e_shoff)), file.e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if (std::string_view(&code.at(sections[file.e_shstrndx].sh_offset + section.sh_name)) == ".nv.shared.run")
      return static_cast<int64_t>(section.sh_size);
  }
  return 0;
}

/// No kernel may use what the card lacks. Of each routine that asks for shared memory, the kernel that asks
/// for most is compiled; in a full run, several of every routine. Returns the routines' names.
inline std::set<std::string> expectToFit(const std::vector<Program>& programs, const Card& card) {
  std::map<std::string, std::set<std::pair<int64_t, std::string>, std::greater<>>> kernels;
  for (const Program& program : programs) {
    forEachKernel(program, card, false,
                  [&](const std::string& name, const codegen::Source& step, const std::string& text) {
                    EXPECT_EQ(nearestFor(text, card.architecture), card.architecture) << name;
                    EXPECT_LE(step.cluster, card.target().cluster) << name;
                    kernels[name].emplace(step.sharedBytes, text);
                  });
  }
  // From Hopper on, the code also declares what the driver keeps for itself.
  const int64_t limit = (card.sharedKib + (card.architecture >= 90 ? 1 : 0)) << 10;
  std::set<std::string> names;
  for (const auto& [name, largestFirst] : kernels) {
    names.insert(name);
    for (int left = isFullRun() ? 4 : 1; const auto& [asked, text] : largestFirst) {
      if (left-- == 0 || (asked == 0 && !isFullRun())) break;
      EXPECT_LE(asked + declaredShared(cuda::compileCached(text, card.architecture)), limit) << name;
    }
  }
  return names;
}

}  // namespace trestle::test
