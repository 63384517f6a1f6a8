// Marian's encoder-decoder, and the layers and weights that it becomes.
#pragma once

#include "convert/decoder_weights.h"

namespace trestle {

struct Marian {
  /// The encoder or the decoder.
  struct Half {
    int64_t tokens = 0;
    int64_t blocks = 0;
    int64_t heads = 0;
    int64_t hiddenWidth = 0;
  };
  /// As the keys of translation_target.
  struct Search {
    int64_t startId = 0;
    int64_t endId = 0;
    int64_t maxTokens = 0;
    int64_t beams = 1;
    double lengthPenalty = 1;
    std::string earlyStopping = "false";
    std::vector<int64_t> bannedIds;
    bool renormalize = false;
    bool forceEnd = false;
  };

  Half encoder;
  Half decoder;
  int64_t width = 0;
  int64_t positions = 0;
  int64_t padId = 0;
  /// Under our name for it.
  std::string activation;
  /// Whether embeddings are multiplied by the root of the width.
  bool scaled = false;
  /// Whether both halves have one table. The head always uses the decoder's.
  bool shared = true;
  Search search;
};

/// Its sections, after the overrides, which see the repeated [encoder] and [decoder].
Description describe(const Marian& marian, const Origin& origin,
                     const std::vector<std::string>& overrides = {});
/// Under `transformers`' names.
std::vector<WeightLayout> layoutOf(const Marian& marian);
/// Removes second copies of tied tables, and the tables of positions, after checking them.
void dropRedundant(StoredTensors& tensors, const Marian& marian);

/// What a translation model's keys suggest. Only matchWeights shows whether it is that.
Marian guessMarian(Model& model);
std::map<std::string, std::string> matchWeights(const Marian& marian, Model& model);

}  // namespace trestle
