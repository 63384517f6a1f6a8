// Consecutive f32 steps of a tile program, run on a few vectors at a time. Each hands its result to the next
// in registers, so most values are never stored, and arithmetic overlaps with waiting for memory.
#pragma once

#include <span>

#include "contexts/cpu/loop/primitives.h"

namespace trestle::cpu {

struct Step;

struct Relay {
  struct Leg {
    /// Its true type depends on the instruction set.
    void (*function)();
    /// As Step::arguments and Step::steps.
    std::array<int, mostArguments> values{};
    std::array<int, mostArguments> steps{};
  };

  /// The steps that it replaces.
  size_t first = 0;
  size_t last = 0;
  /// Those among them whose values need a place in memory.
  std::vector<size_t> stored;
  std::vector<Leg> legs;
  /// So many of the first only fetch outputs, which a loop that works in place can skip.
  size_t outputFetches = 0;
  /// It takes tiles whose length is a multiple of this power of two.
  int64_t grain = 0;
  void (*run)(const Leg* legs, std::byte* const* values, int64_t length) = nullptr;
};

/// Puts the loads first, and each step right after one that it reads where that can be done.
void orderForRelays(std::vector<Step>& steps, size_t values);
/// In the order of the steps. They take over fetching ahead, and leave it out unless `fetches`.
std::vector<Relay> findRelays(std::span<Step> steps, size_t values, bool fetches);

}  // namespace trestle::cpu
