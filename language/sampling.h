// How the next token is chosen from a model's scores.
#pragma once

#include <cstdint>

namespace trestle {

/// Applied in this order. A token that ties with the last one kept is kept too.
struct Sampling {
  /// Divides the positive scores of the tokens so far, the prompt's included, and multiplies the negative.
  double repetitionPenalty = 1;
  /// Divides the scores; 0 takes the best.
  double temperature = 1;
  /// Keeps that many of the best; 0 keeps all.
  int64_t topK = 0;
  /// Keeps the fewest of the best that have this share of what is left.
  double topP = 1;
  /// A draw depends on this, the token's place and the scores, and not on what else is generated.
  int64_t seed = 0;

  /// Throws InputError if one is out of range.
  void check() const;
};

}  // namespace trestle
