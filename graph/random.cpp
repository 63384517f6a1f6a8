#include "graph/random.h"

#include <numbers>

namespace trestle {
namespace {

/// A bijection on u32 in which each input bit flips half the output bits (Wellons's lowbias32 constants).
Scalar mix(Scalar x) {
  x = (x ^ (x >> 16)) * 0x7feb352d;
  x = (x ^ (x >> 15)) * 0x846ca68b;
  return x ^ (x >> 16);
}

Scalar word(uint64_t bits) { return Scalar(static_cast<uint32_t>(bits)).to(DType::u32); }

}  // namespace

RandomKey randomKey(uint64_t seed, std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a: std::hash differs between platforms.
  const auto absorb = [&](uint8_t byte) { hash = (hash ^ byte) * 0x100000001b3; };
  for (unsigned shift = 0; shift < 64; shift += 8) absorb(static_cast<uint8_t>(seed >> shift));
  for (const char letter : name) absorb(letter);
  return foldIn({word(hash), word(hash >> 32U)}, Scalar(0).to(DType::i64));
}

RandomKey foldIn(const RandomKey& key, Scalar number) {
  return {randomBits(key, number), randomBits({key.high, key.low + 0x9e3779b9}, number)};
}

Scalar randomBits(const RandomKey& key, Scalar counter) {
  return mix(mix(counter.to(DType::u32) + key.low) ^ (key.high + (counter >> 32).to(DType::u32)));
}

Scalar randomUniform(const RandomKey& key, Scalar counter) {
  return ((randomBits(key, counter) >> 9).to(DType::f32) + 0.5) * 0x1p-23;
}

Scalar randomNormal(const RandomKey& key, Scalar counter) {
  const Scalar radius = sqrt(-2 * log(randomUniform(key, counter * 2)));
  return radius * cos((2 * std::numbers::pi) * randomUniform(key, counter * 2 + 1));
}

}  // namespace trestle
