// From nntrainer's enums to the names of types.
#include "api/model.h"
#include "graph/version.h"

namespace ml::train {
namespace {

using trestle::InputError;

template <class Enum>
std::string nameOf(Enum type, const char* family, std::initializer_list<std::pair<Enum, const char*>> names) {
  for (const auto& [known, name] : names) {
    if (known == type) return name;
  }
  throw InputError("{} is not the number of a known {} type", static_cast<int>(type), family);
}

std::string nameOf(DatasetType type) {
  if (type == DatasetType::GENERATOR) throw InputError("a GENERATOR data set needs its callback");
  return nameOf(type, "data set", {{DatasetType::FILE, "file"}, {DatasetType::DIR, "dir"}});
}

}  // namespace

std::string getVersion() { return TRESTLE_VERSION; }

std::unique_ptr<Model> createModel(ModelType type, const std::vector<std::string>& properties) {
  if (type != ModelType::NEURAL_NET) throw InputError("the only ModelType is NEURAL_NET");
  return createModel(properties);
}

std::unique_ptr<Layer> createLayer(LayerType type, const std::vector<std::string>& properties) {
  const std::initializer_list<std::pair<LayerType, const char*>> names{
      {LAYER_IN, "input"},
      {LAYER_FC, "fully_connected"},
      {LAYER_BN, "batch_normalization"},
      {LAYER_CONV2D, "conv2d"},
      {LAYER_POOLING2D, "pooling2d"},
      {LAYER_FLATTEN, "flatten"},
      {LAYER_ACTIVATION, "activation"},
      {LAYER_ADDITION, "addition"},
      {LAYER_CONCAT, "concat"},
      {LAYER_MULTIOUT, "multiout"},
      {LAYER_EMBEDDING, "embedding"},
      {LAYER_RNN, "rnn"},
      {LAYER_LSTM, "lstm"},
      {LAYER_SPLIT, "split"},
      {LAYER_GRU, "gru"},
      {LAYER_PERMUTE, "permute"},
      {LAYER_DROPOUT, "dropout"},
      {LAYER_BACKBONE_NNSTREAMER, "backbone_nnstreamer"},
      {LAYER_CENTROID_KNN, "centroid_knn"},
      {LAYER_CONV1D, "conv1d"},
      {LAYER_LSTMCELL, "lstmcell"},
      {LAYER_GRUCELL, "grucell"},
      {LAYER_RNNCELL, "rnncell"},
      {LAYER_ZONEOUT_LSTMCELL, "zoneout_lstmcell"},
      {LAYER_ATTENTION, "attention"},
      {LAYER_MOL_ATTENTION, "mol_attention"},
      {LAYER_MULTI_HEAD_ATTENTION, "multi_head_attention"},
      {LAYER_LAYER_NORMALIZATION, "layer_normalization"},
      {LAYER_POSITIONAL_ENCODING, "positional_encoding"},
      {LAYER_IDENTITY, "identity"},
      {LAYER_SWIGLU, "swiglu"},
      {LAYER_WEIGHT, "weight"},
      {LAYER_ADD, "add"},
      {LAYER_SUBTRACT, "subtract"},
      {LAYER_MULTIPLY, "multiply"},
      {LAYER_DIVIDE, "divide"},
      {LAYER_TRANSPOSE, "transpose"},
      {LAYER_CONV2D_TRANSPOSE, "conv2dtranspose"},
      {LAYER_POW, "pow"},
      {LAYER_TENSOR, "tensor"},
      {LAYER_SQRT, "sqrt"},
      {LAYER_SINE, "sin"},
      {LAYER_COSINE, "cos"},
      {LAYER_TANGENT, "tan"},
      {LAYER_MATMUL, "matmul"},
      {LAYER_CHANNEL_SHUFFLE, "channel_shuffle"},
      {LAYER_NEG, "negative"},
      {LAYER_GATHER, "gather"},
      {LAYER_REDUCE_SUM, "reduce_sum"},
      {LAYER_SLICE, "slice"},
      {LAYER_CAST, "cast"},
      {LAYER_REDUCE_MEAN, "reduce_mean"},
      {LAYER_RESHAPE, "reshape"},
      {LAYER_UPSAMPLE2D, "upsample2d"},
      {LAYER_PREPROCESS_FLIP, "preprocess_flip"},
      {LAYER_PREPROCESS_TRANSLATE, "preprocess_translate"},
      {LAYER_PREPROCESS_L2NORM, "preprocess_l2norm"},
      {LAYER_LOSS_MSE, "mse"},
      {LAYER_LOSS_CROSS_ENTROPY_SIGMOID, "cross_sigmoid"},
      {LAYER_LOSS_CROSS_ENTROPY_SOFTMAX, "cross_softmax"},
      {LAYER_RMSNORM, "rmsnorm"},
      {LAYER_TIME_DIST, "time_dist"},
      {LAYER_BACKBONE_TFLITE, "backbone_tflite"},
      {LAYER_LOSS_CONSTANT_DERIVATIVE, "constant_derivative"},
  };
  return createLayer(nameOf(type, "layer", names), properties);
}

std::unique_ptr<Optimizer> createOptimizer(OptimizerType type, const std::vector<std::string>& properties) {
  return createOptimizer(nameOf(type, "optimizer", {{ADAM, "adam"}, {SGD, "sgd"}, {ADAMW, "adamw"}}),
                         properties);
}

std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(
    LearningRateSchedulerType type, const std::vector<std::string>& properties) {
  const std::string name =
      nameOf(type, "scheduler",
             {{CONSTANT, "constant"}, {EXPONENTIAL, "exponential"}, {STEP, "step"}, {COSINE, "cosine"}});
  return createLearningRateScheduler(name, properties);
}

std::unique_ptr<Dataset> createDataset(DatasetType type, const std::vector<std::string>& properties) {
  return createDataset(nameOf(type), properties);
}

std::unique_ptr<Dataset> createDataset(DatasetType type, const char* path,
                                       const std::vector<std::string>& properties) {
  if (path == nullptr) throw InputError("createDataset was given no path");
  std::unique_ptr<Dataset> dataset = createDataset(type, properties);
  dataset->set({"path", path});
  return dataset;
}

std::unique_ptr<Dataset> createDataset(DatasetType type, datagen_cb generator, void* data,
                                       const std::vector<std::string>& properties) {
  if (type != DatasetType::GENERATOR) throw InputError("only a GENERATOR data set takes a callback");
  if (!generator) throw InputError("createDataset was given no generator");
  return createDataset(
      [generator = std::move(generator), data](float** inputs, float** labels, bool* last) {
        return generator(inputs, labels, last, data);
      },
      properties);
}

}  // namespace ml::train
