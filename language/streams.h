// The device's side of generation: sequences, their cache, and the plans that fill and extend them.
#pragma once

#include <chrono>
#include <list>

#include "engine/plan.h"
#include "language/choice.h"
#include "language/language_model.h"

namespace trestle {

/// Each slot holds a sequence. Any of them can go into a run together, whatever their lengths and settings.
class Streams {
 public:
  struct Row {
    int64_t slot;
    /// The slot's sequence so far.
    std::span<const TokenId> tokens;
    Sampling sampling;
  };
  struct Extension {
    /// [rows, steps]; negative where the model's scores were not finite.
    Tokens tokens;
    /// [rows or more, vocabulary] for the last step, if asked for.
    std::vector<float> scores;
  };

  /// A sequence may grow to `context` + 1 tokens: nothing looks at the last.
  Streams(const LanguageModel& language, int64_t slots, int64_t context);

  /// Starts their slots afresh, and waits. The head does not run: `extend` goes over the last token again.
  void fill(std::span<const Row> rows);
  /// Adds `steps` tokens to each, at most `burst()`, and waits only after the last.
  Extension extend(std::span<const Row> rows, int64_t steps, bool withScores);
  int64_t burst() const { return burst_; }
  /// Spent on making plans and on their first runs.
  std::chrono::duration<double> setupTime() const { return setupTime_; }

 private:
  class Cache;

  Program fillProgram(int64_t batch, int64_t chunk);
  Program stepProgram(int64_t batch, const Choice& choice, bool withScores);
  Tensor cachedScores(Program& program, const Tensor& slots, const Tensor& places, const Tensor& ids);
  Tensor recomputedScores(const Tensor& places, const Tensor& history);
  /// Where `tokens_` has these places; negative where the slot or the place is.
  Tensor tokenIndex(const Tensor& slots, const Tensor& places) const;
  /// `idle` are inputs that change nothing.
  Plan& plan(const std::string& key, const std::vector<Array>& idle, const std::function<Program()>& write);

  LanguageModel language_;
  int64_t slots_;
  int64_t context_;
  int64_t burst_;
  /// i64 [slots * (context + 1)].
  std::shared_ptr<Variable> tokens_;
  /// Keys and then values, for each attention in the order of a trace.
  std::vector<std::shared_ptr<Variable>> caches_;
  /// The most recently used comes first.
  std::list<std::pair<std::string, Plan>> plans_;
  std::chrono::duration<double> setupTime_{};
};

}  // namespace trestle
