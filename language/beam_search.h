// The host's side of translation: which beams of one text go on, and when none can do better.
#pragma once

#include <span>

#include "formats/tokenizer_json.h"

namespace trestle {

class TranslationTarget;

struct Hypothesis {
  /// Without the start token.
  std::vector<TokenId> tokens;
  /// Their log-probability; once it has ended, divided by the length to the power length_penalty.
  float score = 0;
  /// The beam of the step before that it goes on from.
  int64_t parent = 0;
};

/// A token that may come next, and its log-probability.
struct Candidate {
  TokenId token;
  float score;
};

/// It follows the rules of `transformers`, and so gives the same tokens.
class BeamSearch {
 public:
  BeamSearch(const TranslationTarget& settings, int64_t maxTokens)
      : settings_(&settings), maxTokens_(maxTokens) {}

  /// From the best down, and none once the search is over. At first there is only one.
  const std::vector<Hypothesis>& beams() const { return beams_; }
  /// Takes the `count` likeliest tokens after each of beams(), one beam after another.
  void advance(std::span<const Candidate> candidates, int64_t count);
  /// Once the search is over.
  const Hypothesis& best() const;

 private:
  float penalized(float score, int64_t length) const;
  void finish(Hypothesis hypothesis);
  bool canImprove() const;

  const TranslationTarget* settings_;
  int64_t maxTokens_;
  std::vector<Hypothesis> beams_{1};
  /// The best few, from the best down.
  std::vector<Hypothesis> ended_;
};

}  // namespace trestle
