#include "language/beam_search.h"

#include <cmath>

#include "layers/translation.h"

namespace trestle {

float BeamSearch::penalized(float score, int64_t length) const {
  return score / static_cast<float>(std::pow(length, *settings_->lengthPenalty));
}

void BeamSearch::finish(Hypothesis hypothesis) {
  hypothesis.score = penalized(hypothesis.score, std::ssize(hypothesis.tokens));
  const auto place = std::ranges::upper_bound(ended_, hypothesis.score, std::greater(), &Hypothesis::score);
  ended_.insert(place, std::move(hypothesis));
  if (std::ssize(ended_) > *settings_->beams) ended_.pop_back();
}

bool BeamSearch::canImprove() const {
  if (beams_.empty()) return false;
  if (std::ssize(ended_) < *settings_->beams) return true;
  if (*settings_->beams == 1 || *settings_->earlyStopping == "true") return false;
  const bool hopes = *settings_->earlyStopping == "never" && *settings_->lengthPenalty > 0;
  return penalized(beams_[0].score, hopes ? maxTokens_ : std::ssize(beams_[0].tokens)) > ended_.back().score;
}

void BeamSearch::advance(std::span<const Candidate> candidates, int64_t count) {
  const auto endId = static_cast<TokenId>(*settings_->endId);
  const bool isLast = std::ssize(beams_[0].tokens) + 1 == maxTokens_;
  const bool isForced = isLast && *settings_->forceEnd;
  std::vector<Hypothesis> choices;
  for (int64_t beam = 0; beam < std::ssize(beams_); ++beam) {
    const Candidate forced{endId, 0};
    for (const auto [token, score] :
         isForced ? std::span(&forced, 1) : candidates.subspan(beam * count, count)) {
      if (std::isnan(score)) throw Error("the model's scores are not finite");
      if (std::isfinite(score)) choices.push_back({{token}, beams_[beam].score + score, beam});
    }
  }
  std::ranges::stable_sort(choices, std::greater(), &Hypothesis::score);

  const int64_t width = *settings_->beams;
  std::vector<Hypothesis> next;
  for (int64_t rank = 0; rank < std::ssize(choices) && std::ssize(next) < width; ++rank) {
    Hypothesis& choice = choices[rank];
    const bool ends = isLast || choice.tokens[0] == endId;
    if (ends && rank >= width) continue;
    const std::vector<TokenId>& before = beams_[choice.parent].tokens;
    choice.tokens.insert(choice.tokens.begin(), before.begin(), before.end());
    ends ? finish(std::move(choice)) : next.push_back(std::move(choice));
  }
  beams_ = std::move(next);
  if (!canImprove()) beams_.clear();
}

const Hypothesis& BeamSearch::best() const {
  if (ended_.empty()) throw Error("the model gives every token that is allowed a probability of 0");
  return ended_[0];
}

}  // namespace trestle
