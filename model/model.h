// The model API: the one header that a program needs.
#pragma once

#include <array>
#include <iosfwd>

#include "data/dataset.h"
#include "layers/layer.h"
#include "model/compatibility.h"
#include "model/optimizer.h"
#include "model/settings.h"
#include "model/training.h"

namespace trestle {

class LentWeights;
class Runner;

enum class DatasetMode : uint8_t {
  train = 0,
  valid = 1,
  test = 2,
  // nntrainer's spellings.
  MODE_TRAIN = train,
  MODE_VALID = valid,
  MODE_TEST = test,
};

/// One thread uses a model at a time. Different models may run in different threads.
/// A call that fails throws. Those that return an int, as nntrainer's do, always return 0.
class Model : public ModelSettings {
  using Strings = std::vector<std::string>;
  using Layers = std::vector<std::shared_ptr<Layer>>;

 public:
  Model();
  ~Model() override;

  /// Reads an INI file, or a checkpoint with its weights. Each override is "SECTION.KEY=VALUE".
  int loadFromConfig(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});
  /// The same from sections that are already read.
  void apply(const Description& description);
  /// Also takes nntrainer's keys that have no effect here.
  void set(const Setting& setting) override;
  /// A layer without `input_layers` reads the one added before it.
  int addLayer(std::shared_ptr<Layer> layer);
  /// Adds copies, named "scope/name", of the `reference` layers that `ends` depend on. Each of `starts` is an
  /// input of one of them, "name(n)", and reads the matching one of `inputs`. RECURRENT adds them once for
  /// each time step, with shared weights; docs/cpp.md has its `properties`.
  void addWithReferenceLayers(const Layers& reference, const std::string& scope, const Strings& inputs,
                              const Strings& starts, const Strings& ends, ReferenceLayersType type,
                              const std::vector<std::string>& properties = {});
  int setOptimizer(std::shared_ptr<Optimizer> optimizer);
  int setDataset(DatasetMode mode, std::shared_ptr<Dataset> dataset);

  /// Connects the layers and checks their shapes. The calls below do this if it has not been done.
  /// Afterwards the layers are fixed, and so are the settings that shape the step.
  int compile(ExecutionMode mode = ExecutionMode::TRAIN);
  /// Compiles again after the `input_shape` of an input has changed. The weights must still fit, and stay;
  /// the epoch and the optimizer's state start afresh.
  int reinitialize();

  /// Trains for `epochs`, saving and validating after each. `properties` are [Model] keys.
  /// Throws Error if the loss or a weight stops being finite; the last checkpoint is then still good.
  History train(const std::vector<std::string>& properties = {}, const TrainCallbacks& callbacks = {});
  RunStats evaluate(DatasetMode mode);
  /// Takes any number of samples for each input, and returns f32 N:C:H:W for each last layer.
  std::vector<Array> inference(std::vector<Array> inputs);
  /// The same, with a name for each input to use in messages.
  std::vector<Array> inferenceNamed(std::vector<NamedArray> inputs);
  /// One batch from and to plain memory. The model owns the outputs, which last until its next inference.
  /// With `labels`, getLoss() gives the batch's loss.
  std::vector<float*> inference(unsigned int batch, const std::vector<float*>& inputs,
                                const std::vector<float*>& labels = {});

  /// By the file's ending: .bin is nntrainer's weights, .ini the description alone, and anything else
  /// safetensors. Saving is atomic, and never replaces an INI file.
  void save(const std::filesystem::path& path);
  void save(const std::filesystem::path& path, ModelFormat format);
  /// If loading weights throws, the model is unchanged.
  void load(const std::filesystem::path& path);
  void load(const std::filesystem::path& path, ModelFormat format);

  /// "layer:weight", in the order of a .bin file.
  std::vector<std::string> weightNames();
  Array getWeight(const std::string& name);
  void setWeight(const std::string& name, const Array& values);

  /// In the order they were added. One with no name gets it when the model is compiled.
  const Layers& layers() const { return layers_; }
  /// Null if there is none.
  std::shared_ptr<Layer> findLayer(const std::string& name) const;
  const Optimizer* optimizer() const { return optimizer_.get(); }
  const std::shared_ptr<Dataset>& dataset(DatasetMode mode) const {
    return datasets_[static_cast<size_t>(mode)];
  }
  /// Everything that has been set, as the sections of an INI file.
  Description description() const;
  /// A line for each layer; from verbosity 1 with its settings, and at 2 with its weights. It does not
  /// compile the model, and has no shapes before that.
  void summarize(std::ostream& out, int verbosity = 0);
  /// The compiled form, for tools that look inside.
  Runner& runner();
  /// Such a tool calls this before it reads the weights and after it changes them: the program may hold
  /// pointers to them.
  void exchangeWeights();

  // The rest of nntrainer's calls, in compatibility.cpp. docs/nntrainer.md says how they differ.
  int initialize(ExecutionMode mode = ExecutionMode::TRAIN) { return compile(mode); }
  int allocate(ExecutionMode mode = ExecutionMode::TRAIN) { return compile(mode); }
  bool getCompiled() const { return runner_ != nullptr; }
  bool getInitialized() const { return getCompiled(); }
  bool getLoadedFromConfig() const { return loadedFromConfig_; }
  int getLayer(const char* name, std::shared_ptr<Layer>* layer) const;
  void forEachLayer(const std::function<void(Layer&, NoLayerContext&, void*)>& visit, void* data = nullptr);
  std::vector<TensorDim> getInputDimension();
  /// Of the labels, or of the outputs if there is no loss.
  std::vector<TensorDim> getOutputDimension();
  void resetInputDimension(const std::vector<TensorDim>& shapes);
  /// A template only so that `train(properties, {})` means the other one.
  template <class = void>
  int train(const std::vector<std::string>& properties, const std::function<bool(void*)>& stop,
            void* stopData = nullptr, const std::function<void(void*)>& epoch = {},
            void* epochData = nullptr) {
    return trainUntil(
        properties, [&] { return stop && stop(stopData); }, [&] { epoch ? epoch(epochData) : void(); });
  }
  /// Positions `from` to `to` - 1 of a sequence are at the start of each sample. Returns the last one's
  /// outputs for the caller to delete[]; or, if `allPositions`, those of each, as inference() does.
  std::vector<float*> incremental_inference(unsigned int batch, const std::vector<float*>& inputs,
                                            const std::vector<float*>& labels, unsigned int initialLength,
                                            unsigned int from, unsigned int to, bool allPositions = false);
  /// Always throws.
  static void exports(ExportMethods method, const std::string& path);
  unsigned int getCurrentEpoch() const;
  float getLoss() const { return static_cast<float>(lastLoss_); }
  float getTrainingLoss() const { return getTrainingStats().loss; }
  float getValidationLoss() const { return getValidStats().loss; }
  PercentStats getTrainingStats() const { return inPercent(lastEpoch_.train); }
  PercentStats getValidStats() const { return inPercent(lastEpoch_.valid.value_or(RunStats{})); }
  /// Evaluates the test set now.
  PercentStats getTestStats();

 private:
  friend std::unique_ptr<Model> copyConfiguration(const Model& from);

  /// Each input's positions so far, for incremental_inference.
  struct Sequences {
    std::vector<Array> inputs;
    int64_t length = 0;
  };

  std::vector<EpochStats> runEpochs(const std::vector<std::string>& properties,
                                    const TrainCallbacks& callbacks);
  void startRun(const Samples* validation);
  int trainUntil(const std::vector<std::string>& properties, const std::function<bool()>& stop,
                 const std::function<void()>& epoch);
  PercentStats inPercent(const RunStats& stats) const;
  void saveIni(const std::filesystem::path& path, bool withWeights);

  Layers layers_;
  std::shared_ptr<Optimizer> optimizer_;
  std::array<std::shared_ptr<Dataset>, 3> datasets_;
  std::unique_ptr<Runner> runner_;
  std::shared_ptr<LentWeights> lentWeights_;
  /// Files that hold this run's own state, and so may be replaced.
  std::vector<std::filesystem::path> ownFiles_;
  /// Weights to load once the model is compiled, since layers may be added until then.
  std::filesystem::path awaitedWeights_;
  bool loadedFromConfig_ = false;
  EpochStats lastEpoch_;
  double lastLoss_ = 0;
  std::vector<Array> outputs_;
  Sequences sequences_;
};

/// `properties` are [Model] keys.
std::unique_ptr<Model> createModel(const std::vector<std::string>& properties = {});
/// A model with copies of the settings, the layers and the optimizer, the same data sets, and new weights.
std::unique_ptr<Model> copyConfiguration(const Model& from);

/// "train_set", "valid_set" or "test_set".
std::string sectionName(DatasetMode mode);

}  // namespace trestle
