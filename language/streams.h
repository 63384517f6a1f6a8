// The device's side of generation: sequences, their cache, and the plans that fill and extend them.
#pragma once

#include "language/choice.h"
#include "language/language_model.h"
#include "language/page_table.h"
#include "language/paged_cache.h"
#include "language/plans.h"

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
  Streams(const LanguageModel& language, int64_t slots, int64_t context, bool sharesPages);

  /// Starts their slots afresh, and waits. The head does not run: `extend` goes over the last token again.
  /// Returns how many tokens of each were in the cache already.
  std::vector<int64_t> fill(std::span<const Row> rows);
  /// Adds `steps` tokens to each, at most `burst()`, and waits only after the last.
  Extension extend(std::span<const Row> rows, int64_t steps, bool withScores);
  void release(int64_t slot) { pages_.release(slot); }
  int64_t burst() const { return burst_; }
  /// Spent on making plans and on their first runs.
  std::chrono::duration<double> setupTime() const { return plans_.setupTime(); }

 private:
  /// The tokens of a slot from `first` on.
  struct Piece {
    int64_t slot;
    std::span<const TokenId> tokens;
    int64_t first;

    int64_t size() const { return std::ssize(tokens) - first; }
  };

  void fillTogether(std::vector<Piece> pieces);
  void fillChunk(std::span<const Piece> pieces, int64_t batch, int64_t start, int64_t chunk);
  /// Puts tokens whose rows are in the cache into `tokens_`.
  void recall(const Piece& piece);
  /// Slots, the places of the chunk's tokens, and their ids.
  static std::vector<Array> chunkInputs(std::span<const Piece> pieces, int64_t batch, int64_t start,
                                        int64_t chunk);
  /// i64 [batch, pages of a slot], for `slots` [batch, 1].
  Array pagesInput(const Array& slots) const;
  Program fillProgram(const std::vector<Array>& inputs, bool withCache);
  /// i64 [batch, 1]: the places of the last tokens, which a step moves on.
  const std::shared_ptr<Variable>& placesOf(int64_t batch);
  Program stepProgram(const std::vector<Array>& inputs, const Choice& choice, bool withScores);
  Tensor cachedScores(Program& program, const Tensor& pages, const Tensor& places, const Tensor& ids);
  Tensor recomputedScores(const Tensor& places, const Tensor& history);
  /// Where `tokens_` has these places; negative where the slot or the place is.
  Tensor tokenIndex(const Tensor& slots, const Tensor& places) const;

  LanguageModel language_;
  int64_t slots_;
  int64_t context_;
  int64_t burst_;
  int64_t pagesPerSlot_ = divideUp(context_, PageTable::pageRows);
  bool sharesPages_;
  PageTable pages_;
  /// i64 [slots * (context + 1)].
  std::shared_ptr<Variable> tokens_;
  std::map<int64_t, std::shared_ptr<Variable>> places_;
  PagedCache cache_;
  Plans plans_;
};

}  // namespace trestle
