// A model's layers and weights, traced into ops on demand.
#pragma once

#include "data/samples.h"
#include "engine/program.h"
#include "layers/loss.h"
#include "model/layer_graph.h"
#include "model/settings.h"

namespace trestle {

class Quantizer;
struct CodedWeight;

struct Weight {
  WeightSpec spec;
  /// Named "layer:weight".
  std::shared_ptr<Variable> variable;
  /// The layer that it belongs to, and not one that shares it.
  int layer = 0;
  bool trained = false;
  double clipNorm = 0;
};

/// A last layer that takes a label.
struct Head {
  int layer = 0;
  std::shared_ptr<const Loss> loss;
  /// The activation that made the prediction, for scoring it.
  std::string link;
};

/// One forward pass.
struct Trace {
  bool training = false;
  Tensors inputs;
  /// i64: how many samples come before this batch in its step. No tensor if it is the only batch.
  Tensor firstSample;
  /// Each layer's, after its activation.
  std::vector<Tensors> outputs;
  /// Each layer's first, before its activation.
  Tensors raw;
  /// By the variable's name.
  std::map<std::string, Update> updates;
  Decoding* decoding = nullptr;
};

/// B:C:H:W from C:H:W.
inline Dims batched(int64_t batch, const Dims& sample) { return {batch, sample[0], sample[1], sample[2]}; }

class Network {
 public:
  /// Checks every layer's shapes and declares the weights. Nothing is allocated yet.
  Network(const std::vector<std::shared_ptr<Layer>>& layers, const ModelSettings& settings);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  /// `inputs` are f32, as inputFields() lists them.
  Trace trace(const Tensors& inputs, bool training, const Tensor& firstSample = {},
              Decoding* decoding = nullptr);
  /// Adds to the trace the updates that a head makes from its label.
  void learn(Trace& trace, const Head& head, const Tensor& label);
  /// The mean loss at a head.
  Tensor loss(const Trace& trace, const Head& head, const Tensor& label) const;
  /// The outputs of the layers that nothing reads, in declaration order.
  Tensors results(const Trace& trace) const;
  /// The first of them, from before any softmax that it ends in.
  Tensor scores(const Trace& trace) const;
  /// Placeholders for `trace`.
  Tensors inputsFor(int64_t batch) const;

  const ModelSettings& settings() const { return settings_; }
  const LayerGraph& graph() const { return graph_; }
  const Layer& layerAt(int layer) const { return *graph_.vertices[layer].layer; }
  const std::shared_ptr<const Site>& site(int layer) const { return sites_[layer]; }
  /// Where the model's own counters live: with the last layer.
  const std::shared_ptr<const Site>& home() const { return home_; }
  /// The layer that each input feeds, and what it needs.
  const std::vector<int>& inputLayers() const { return inputLayers_; }
  const std::vector<Field>& inputFields() const { return inputFields_; }
  /// In the order of the labels.
  const std::vector<Head>& heads() const { return heads_; }
  std::vector<Field> labelFields() const;
  /// The inputs, and then perhaps the labels.
  std::vector<Field> fields(bool withLabels) const;
  /// C:H:W of each layer's first output.
  const Dims& shape(int layer) const { return shapes_[layer]; }
  const std::vector<Dims>& resultShapes() const { return resultShapes_; }
  /// The layer behind each result; -1 if some last layer has several, so that it cannot be told.
  std::vector<int> resultLayers() const;
  /// The layer itself, or the one that it shares from.
  int ownerOfWeights(int layer) const;
  /// In the order of a .bin file.
  const std::vector<const Weight*>& weights() const { return fileOrder_; }
  /// Null unless the model has quantize_ keys. A trace has its weights rounded, but not yet its activations.
  Quantizer* quantizer() const { return quantizer_.get(); }
  /// Null unless the weight is held as codes alone.
  const CodedWeight* codesOf(const Weight& weight) const;
  /// The ranges of the activations that are rounded.
  std::vector<Variable*> ranges() const;
  /// i64: the number of steps taken.
  Variable& step() const { return *step_; }
  /// i64 that steps set if they meet a value that a layer cannot take; null while no trace checks any.
  Variable* badData() const { return checksData_ ? badData_.get() : nullptr; }
  InputError badDataError(int64_t flag) const;

 private:
  class LayerPass;

  void placeLayers();
  void findInputs();
  void findHeads();
  const Weight& declare(int layer, const WeightSpec& spec);
  void noteIds(int layer, const Tensor& x, int64_t count, const Tensors& inputs);
  void traceLayer(int layer, Tensors inputs, Trace& trace);

  const ModelSettings& settings_;
  LayerGraph graph_;
  std::vector<std::shared_ptr<const Site>> sites_;
  std::shared_ptr<const Site> home_;
  std::vector<int> inputLayers_;
  std::vector<Field> inputFields_;
  std::vector<Head> heads_;
  std::vector<Dims> shapes_;
  std::vector<Dims> resultShapes_;
  std::map<std::string, Weight> weights_;
  std::vector<const Weight*> fileOrder_;
  std::shared_ptr<Variable> step_;
  std::shared_ptr<Variable> badData_;
  bool checksData_ = false;
  std::unique_ptr<Quantizer> quantizer_;
  bool declaring_ = true;
};

}  // namespace trestle
