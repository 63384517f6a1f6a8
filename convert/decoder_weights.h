// How a format's tensors make up a decoder's weights, in both directions.
#pragma once

#include "convert/decoder.h"
#include "formats/mapped_safetensors.h"
#include "formats/safetensors.h"

namespace trestle {

/// A format's names for the parts of a decoder, each to be followed by ".weight" or ".bias".
struct Naming {
  std::string tokens;
  std::string positions;
  std::string norm;
  std::string head;
  /// Followed by the block's number, a dot, and one of the rest.
  std::string block;
  std::string norm1;
  /// One for all three, or one each.
  std::vector<std::string> qkv;
  std::string output;
  std::string norm2;
  std::string gate;
  std::string up;
  std::string down;
  /// Whether a block's matrices are [outputs, inputs]. Ours are the other way round.
  bool transposed = false;
};

/// One of our weights, as a matrix, and the tensors that lie side by side in it.
struct WeightLayout {
  struct Piece {
    std::string name;
    /// As the file has it.
    Dims shape;
    int64_t firstColumn = 0;
    int64_t columns = 0;
  };

  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;
  std::vector<Piece> pieces;
};

using StoredTensors = std::map<std::string, StoredTensor>;

std::vector<WeightLayout> layoutOf(const Decoder& decoder, const Naming& naming);

/// Throws InputError unless the tensors are just those of the layout, and floats.
void checkTensors(const std::vector<WeightLayout>& layout, const StoredTensors& tensors);
/// For checked tensors, and a model that `describe` gave. Throws if an override has changed its weights.
void setWeights(Model& model, const std::vector<WeightLayout>& layout, const StoredTensors& tensors);
/// In f32. `names` are as matchWeights gives them.
std::vector<NamedArray> tensorsOf(Model& model, const std::vector<WeightLayout>& layout,
                                  const std::map<std::string, std::string>& names);

}  // namespace trestle
