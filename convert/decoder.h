// The language models that other formats hold, apart from any format, and the layers that each becomes.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "formats/description.h"

namespace trestle {

class Model;

struct Decoder {
  /// GPT-2 has trained positions and layer normalisation, and the others rotary embedding and RMS
  /// normalisation. Llama and Qwen 2 have a gate. NanoChat's norms have no weights, and it also normalises
  /// the embedding, queries and keys.
  enum class Family : uint8_t { gpt2, llama, qwen2, nanochat };
  /// Where a head has the two columns that rotary embedding turns together. Our layers lack `swappedHalves`,
  /// which is `halves` turned the other way.
  enum class Pairs : uint8_t { halves, adjacent, swappedHalves };

  Family family = Family::llama;
  int64_t tokens = 0;
  int64_t context = 0;
  int64_t blocks = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t keyHeads = 0;
  int64_t headWidth = 0;
  int64_t hiddenWidth = 0;
  /// Under our name for it.
  std::string activation;
  double epsilon = 0;
  double rotaryBase = 0;
  /// As the key rotary_scaling has them.
  std::optional<std::array<double, 4>> rotaryScaling;
  bool qkvBias = false;
  bool outputBias = false;
  bool hiddenBias = false;
  /// Whether the head uses the embedding's table.
  bool tied = false;
  /// As the head's key soft_cap.
  double softCap = 0;

  // Our layers have these choices, which change where the weights lie and not what they compute.
  Pairs pairs = Pairs::halves;
  /// As the key joined_weights.
  bool joined = true;

  bool isGated() const { return family == Family::llama || family == Family::qwen2; }
};

/// Its sections, after the overrides, which see one repeated [block].
Description describe(const Decoder& decoder, const Origin& origin,
                     const std::vector<std::string>& overrides = {});

/// What a model's first layers of each type suggest. Only matchWeights shows whether it is that.
Decoder guessDecoder(Model& model);

/// The model's name for each of the decoder's weights. Throws InputError, naming the first layer that
/// differs, unless the two make the same ops for inference.
std::map<std::string, std::string> matchWeights(const Decoder& decoder, Model& model);

}  // namespace trestle
