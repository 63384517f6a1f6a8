#pragma once

#include <cstdint>

namespace trestle {

/// Output number `counter` of the SplitMix64 generator started at `key`: random bits that are the same on
/// every platform, and can be had in any order.
constexpr uint64_t randomBits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + ((counter + 1) * 0x9e3779b97f4a7c15U);
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace trestle
