// How a format's tensors make up a decoder's weights, in both directions.
#pragma once

#include "convert/decoder.h"
#include "formats/mapped_safetensors.h"
#include "formats/safetensors.h"

namespace trestle {

struct StoredRows;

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
  /// In the outputs of the query and key matrices, which must then be transposed and apart.
  Decoder::Pairs pairs = Decoder::Pairs::halves;
};

/// One of our weights, as a matrix, and the tensors that lie side by side in it.
struct WeightLayout {
  struct Piece {
    std::string name;
    /// As the file has it.
    Dims shape;
    int64_t firstColumn = 0;
    int64_t columns = 0;
    /// For each run of this many of the file's outputs, where ours are. Empty if they are in the same order.
    std::vector<int64_t> order;
  };

  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;
  /// None for a gain that the format lacks, and that must be all ones.
  std::vector<Piece> pieces;
};

class LayoutBuilder {
 public:
  using Parts = std::vector<std::pair<std::string, int64_t>>;

  /// `shifts` says whether norms have a beta, and `transposed` is as in a Naming.
  LayoutBuilder(int64_t width, bool shifts, bool transposed)
      : width_(width), shifts_(shifts), transposed_(transposed) {}

  void table(const std::string& layer, const std::string& name, int64_t rows) {
    add({layer + ":embedding", rows}, {{name, width_}}, ".weight", false);
  }

  void norm(const std::string& layer, const std::string& name) {
    add({layer + ":gamma", 1}, {{name, width_}}, ".weight", true);
    if (shifts_) add({layer + ":beta", 1}, {{name, width_}}, ".bias", true);
  }

  /// Each of the parts is a name and its number of outputs.
  void dense(const std::string& role, int64_t inputs, const Parts& parts, bool biased) {
    add({.name = role + "_weight", .rows = inputs, .transposed = transposed_}, parts, ".weight", false);
    if (biased) add({role + "_bias", 1}, parts, ".bias", true);
  }

  std::vector<WeightLayout> weights;

 private:
  void add(WeightLayout weight, const Parts& parts, const char* ending, bool isVector) {
    for (const auto& [name, columns] : parts) {
      const Dims matrix = weight.transposed ? Dims{columns, weight.rows} : Dims{weight.rows, columns};
      weight.pieces.push_back({name + ending, isVector ? Dims{columns} : matrix, weight.columns, columns});
      weight.columns += columns;
    }
    weights.push_back(std::move(weight));
  }

  int64_t width_;
  bool shifts_;
  bool transposed_;
};

using StoredTensors = std::map<std::string, StoredTensor>;

std::vector<WeightLayout> layoutOf(const Decoder& decoder, const Naming& naming);

/// Throws InputError unless the tensors are just those of the layout, and floats or quantised matrices.
void checkTensors(const std::vector<WeightLayout>& layout, const StoredTensors& tensors);
/// For checked tensors, and a model that `describe` gave. Throws if an override has changed its weights.
void setWeights(Model& model, const std::vector<WeightLayout>& layout, const StoredTensors& tensors);

/// One of a format's tensors, read from a model. It refers to its arguments.
class ModelPiece {
 public:
  /// `name` is the model's for the weight.
  ModelPiece(Model& model, const std::string& name, const WeightLayout& weight,
             const WeightLayout::Piece& piece)
      : model_(model), name_(name), weight_(weight), piece_(piece) {}

  /// In f32, with any adapter merged.
  Array values() const;
  /// Null unless the model still reads just this tensor from a file.
  const StoredRows* stored() const;
  /// The bytes of that, in this format's order.
  std::vector<std::byte> storedBytes() const;

 private:
  Model& model_;
  const std::string& name_;
  const WeightLayout& weight_;
  const WeightLayout::Piece& piece_;
};

/// In f32. `names` are as matchWeights gives them.
std::vector<NamedArray> tensorsOf(Model& model, const std::vector<WeightLayout>& layout,
                                  const std::map<std::string, std::string>& names);

}  // namespace trestle
