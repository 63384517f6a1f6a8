// An ONNX graph as one layer.
#pragma once

#include <set>

#include "convert/onnx/document.h"
#include "layers/embedded.h"
#include "layers/layer.h"
#include "model/coded_weight.h"

namespace trestle::onnx {

class Importer;

class GraphLayer final : public Layer, public Embedded {
 public:
  void set(const Setting& setting) override;
  Arity inputCount() const override;
  Tensors forward(Pass& pass, const Tensors& inputs) const override;
  std::string structure() const override;

  /// Reads the file the first time.
  const Graph& graph() const { return contents().document.graph; }

 private:
  struct Contents {
    Document document;
    /// From the constants that are weights to their names as such.
    std::map<std::string, std::string> weights;
    std::set<std::string> statistics;
    /// By their names as weights: those that a checkpoint has quantised. Their constants hold zeros.
    std::map<std::string, CodedWeight> codes;
  };
  using Weights = std::map<std::string, Tensor>;
  using Names = std::vector<std::string>;

  static Kind<Names> namesKind();
  const Contents& contents() const;
  Contents readStored() const;
  Weights weightsFor(Pass& pass) const;
  Importer importer(const Weights& weights, Pass* pass) const;
  Tensors trace(Importer& importer, const Tensors& inputs) const;
  bool stretches(const Weights& weights, const Tensors& inputs, int64_t stated) const;
  Tensors inParts(Pass& pass, const Weights& weights, const Tensors& inputs, int64_t stated,
                  int64_t step) const;

  Property<std::filesystem::path> path_{this, "model_path", required,
                                        "The .onnx file. `backbone = FILE.onnx` gives this and the type.",
                                        kinds::inputPath()};
  Property<Names> outputs_{this, "outputs", unset,
                           "Cuts the graph at these tensors; by default it gives its own outputs.",
                           namesKind()};
  Property<Names> frozen_{this, "frozen", unset,
                          "Weights whose names start with any of these are not trained.", namesKind()};
  Property<bool> freezes_{
      this, "freeze_statistics", "false",
      "Its batch norms use their moving statistics in training too, as they do if it is not trainable.",
      kinds::boolean()};
  Property<std::string> storedAs_{
      this, "stored_as", unset,
      "If model_path is a checkpoint, the layer there whose graph and weights it takes.", kinds::name()};
  mutable std::optional<Contents> contents_;
};

}  // namespace trestle::onnx
