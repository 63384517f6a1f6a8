// Counter-based randomness. A value depends on a key and an element's position and on nothing else,
// so every engine, layout and thread count draws the same numbers.
#pragma once

#include <string_view>

#include "graph/scalar.h"

namespace trestle {

/// Two u32 words.
struct RandomKey {
  Scalar low;
  Scalar high;
};

/// The key of one named stream under a seed.
RandomKey randomKey(uint64_t seed, std::string_view name);
/// An independent key for each value of an i64, such as the training step.
RandomKey foldIn(const RandomKey& key, Scalar number);

/// u32.
Scalar randomBits(const RandomKey& key, Scalar counter);
/// f32 strictly between 0 and 1.
Scalar randomUniform(const RandomKey& key, Scalar counter);
/// f32 with mean 0 and deviation 1.
Scalar randomNormal(const RandomKey& key, Scalar counter);

}  // namespace trestle
