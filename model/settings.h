#pragma once

#include "graph/dtype.h"
#include "layers/property.h"

namespace trestle {

/// The keys of [Model].
class ModelSettings : public Configurable {
  using Names = std::vector<std::string>;
  using Path = std::filesystem::path;
  static Kind<std::string> weightTypeKind();
  static Kind<std::string> groupKind();

 public:
  std::string label() const override { return "[model]"; }
  /// Of the operands of matrix products and convolutions, by `precision` or else `model_tensor_type`.
  DType productType() const;

  Property<int64_t> epochs{this, "epochs", "1", "Passes over the training set.",
                           kinds::integer(1, INT32_MAX)};
  Property<int64_t> batchSize{this, "batch_size", "1", "Samples per batch. The last may be shorter.",
                              kinds::integer(1, INT32_MAX)};
  Property<int64_t> accumulate{this, "accumulate_batches", "1",
                               "Batches per step. Their gradients are averaged as if they were one batch.",
                               kinds::integer(1, INT32_MAX)};
  Property<std::string> loss{
      this, "loss", "none",
      "For each last layer that is not a loss itself. cross needs it to end in softmax or sigmoid.",
      kinds::oneOf({"none", "mse", "cross"})};
  Property<std::string> engine{this, "engine", "cpu",
                               "For layers that name none: a registered name, auto or gpu.", kinds::name()};
  Property<std::string> precision{this, "precision", "fp32",
                                  "Of matrix products and convolutions. Weights and sums stay fp32.",
                                  kinds::oneOf({"fp32", "tf32", "bf16", "fp16", "fp8"})};
  Property<Names> quantizeWeights{
      this, "quantize_weights", "none",
      "Rounds matrices, filters and tables to this type, in training too. LAYER=TYPE "
      "after it is an exception.",
      kinds::listOf(weightTypeKind())};
  Property<std::string> quantizeActivations{this, "quantize_activations", "none",
                                            "Rounds the inputs of products with those weights to this type.",
                                            kinds::oneOf({"none", "uint8", "int8", "fp8"})};
  Property<std::string> quantizePer{this, "quantize_per", "channel",
                                    "What has a scale of its own in those weights.", groupKind()};
  Property<int64_t> seed{this, "seed", "0", "Fixes the first weights, the shuffling and the dropout masks.",
                         kinds::integer(0)};
  Property<bool> deterministic{this, "deterministic", "false",
                               "Makes a GPU run repeat bit for bit, as a CPU run does with the same threads.",
                               kinds::boolean()};
  Property<bool> recompute{this, "recompute", "false",
                           "Computes activations again in the backward pass, for up to two fifths more time, "
                           "so that a step needs less memory.",
                           kinds::boolean()};
  Property<int64_t> threads{this, "threads", unset,
                            "For the cpu engine; by default the cores this process may use.",
                            kinds::integer(1, 1024)};
  Property<bool> shardOptimizer{
      this, "shard_optimizer", "false",
      "Under mpirun or srun, each rank keeps only a share of the optimizer's state.", kinds::boolean()};
  Property<bool> syncBatchNorm{this, "sync_batch_norm", unset,
                               "With several ranks, batch norm uses the whole batch unless this is false.",
                               kinds::boolean()};
  Property<double> bucketMib{this, "bucket_mib", "16",
                             "Ranks exchange gradients in buckets of up to this size.",
                             kinds::number(0, 1024)};
  Property<double> clipGradByNorm{this, "clip_grad_by_norm", unset, "Overrides that key on every layer.",
                                  kinds::number(0)};
  Property<Path> savePath{this, "save_path", unset,
                          "Written after each epoch: .safetensors, or .bin for nntrainer's format.",
                          kinds::outputPath()};
  Property<int64_t> saveSteps{this, "save_steps", unset, "Also writes save_path after every so many steps.",
                              kinds::integer(1)};
  Property<Path> saveBestPath{this, "save_best_path", unset,
                              "Written when the validation accuracy improves, ties going to the lower loss.",
                              kinds::outputPath()};
  Property<int64_t> patience{this, "patience", unset,
                             "Stops after this many epochs with no better validation result.",
                             kinds::integer(1)};
  Property<bool> continueTrain{this, "continue_train", "false",
                               "Goes on from the loaded epoch, step and optimizer state.", kinds::boolean()};
  Property<Names> inputLayers{this, "input_layers", unset,
                              "The order of the model's inputs; by default the last declared comes first.",
                              kinds::listOf(kinds::name())};
  Property<Names> labelLayers{this, "label_layers", unset,
                              "The order of the labels, by the last layers that they belong to.",
                              kinds::listOf(kinds::name())};
  Property<std::string> tensorType{this, "model_tensor_type", "fp32-fp32",
                                   "Any with fp16 means precision = fp16, unless precision is set.",
                                   kinds::tensorType({"fp32-fp32", "fp32-fp16", "fp16-fp32", "fp16-fp16"})};
  Property<double> lossScale{this, "loss_scale", "65536",
                             "In fp16, what the loss is first multiplied by. A step whose gradients overflow "
                             "is skipped, and halves it.",
                             kinds::number(0.001, 1e12)};
  Property<int64_t> lossScaleSteps{this, "loss_scale_steps", "2000",
                                   "The loss scale doubles after this many steps with no overflow.",
                                   kinds::integer(1, 10000000)};
};

}  // namespace trestle
