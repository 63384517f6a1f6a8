// The device's side of translation: what the encoder leaves for a batch of texts, and their beams' cache.
#pragma once

#include <map>

#include "language/beam_search.h"
#include "language/paged_cache.h"
#include "language/plans.h"

namespace trestle {

class Model;
class TranslationSource;

/// The decoder is traced with a sample for each text and a row for each beam, so a text's beams share the
/// memory's keys and values. A page of the cache is one row, and a beam is a list of pages: beams are
/// reordered by copying lists.
class Beams {
 public:
  /// Throws InputError unless it is a translation model whose decoder can use a cache.
  Beams(Model& model, int64_t mostTexts);

  const TranslationTarget& target() const { return *target_; }
  int64_t longestSource() const { return longestSource_; }
  int64_t longestTarget() const { return longestTarget_; }
  /// How many sources `search` takes if the longest has so many tokens.
  int64_t textsFor(int64_t tokens) const;

  /// Runs each source's search to its end.
  void search(std::span<const std::vector<TokenId>> sources, std::span<BeamSearch> searches);
  std::chrono::duration<double> setupTime() const { return plans_.setupTime(); }

 private:
  /// The text in one sample of the batch.
  struct Slot {
    BeamSearch* search;
    /// Of each beam.
    std::vector<std::vector<int64_t>> pages;

    bool isOver() const { return search->beams().empty(); }
  };
  /// The whole model for one token, and the values in it that are the same for every token.
  struct Traced {
    Program program;
    Tensor source;
    Tensors memory;
  };

  /// What the encoder leaves for sources of one length.
  struct Memory {
    int64_t slots = 0;
    /// A row for each slot, for each of a Traced's `memory`.
    std::vector<std::shared_ptr<Variable>> variables;
  };

  void checkModel();
  /// The next size that plans are made for.
  int64_t bucket(int64_t count) const;
  /// The length that a source is padded to.
  int64_t padded(int64_t tokens) const;
  int64_t batchFor(int64_t texts) const;
  Plan& plan(const std::string& key, const std::vector<Array>& idle, const std::function<Program()>& write);
  /// The newest tokens, their places, and each beam's pages.
  static std::vector<Array> idleStep(int64_t batch, int64_t beams, int64_t pages);
  Traced trace(const std::vector<Array>& step);
  Tensor candidatesOf(const Tensor& scores) const;
  Program encoderProgram(const std::vector<Array>& inputs);
  Program stepProgram(const std::vector<Array>& inputs);

  void reserveMemory(int64_t slots);
  void encode(std::span<const std::vector<TokenId>> sources);
  void growCache(int64_t pages);
  void freePages(const std::vector<Slot>& slots, int64_t wanted);
  void step(std::vector<Slot>& slots, int64_t place);
  /// Drops the slots that are over, if the rest then fit a smaller batch.
  void compact(std::vector<Slot>& slots);

  Model* model_;
  const TranslationSource* source_;
  const TranslationTarget* target_;
  int64_t mostTexts_;
  int64_t longestSource_ = 0;
  int64_t longestTarget_ = 0;
  /// How many tokens the device offers for each beam.
  int64_t offered_ = 0;
  std::set<std::string> encoder_;
  /// f32 [tokens]: minus infinity for a banned one, and otherwise 0. Null if none is banned.
  std::shared_ptr<Variable> bans_;
  bool isHost_ = true;

  /// The padded length of the present batch.
  int64_t length_ = 0;
  /// By that length.
  std::map<int64_t, Memory> memories_;
  PagedCache cache_{0, 1};
  /// Some of those that no beam has.
  std::vector<int64_t> freePages_;
  Plans plans_;
};

}  // namespace trestle
