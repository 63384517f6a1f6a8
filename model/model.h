// The model API: the one header that a program needs.
#pragma once

#include <array>

#include "data/dataset.h"
#include "layers/layer.h"
#include "model/optimizer.h"
#include "model/settings.h"
#include "model/training.h"

namespace trestle {

class Runner;

enum class DatasetMode : uint8_t { train, valid, test };

/// One thread uses a model at a time. Different models may run in different threads.
class Model : public ModelSettings {
 public:
  Model();
  ~Model() override;

  /// Reads an INI file, or a checkpoint with its weights. Each override is "SECTION.KEY=VALUE".
  void loadFromConfig(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});
  /// The same from sections that are already read.
  void apply(const Description& description);
  /// A layer without `input_layers` reads the one added before it.
  void addLayer(std::shared_ptr<Layer> layer);
  void setOptimizer(std::shared_ptr<Optimizer> optimizer);
  void setDataset(DatasetMode mode, std::shared_ptr<Dataset> dataset);

  /// Connects the layers and checks their shapes. The calls below do this if it has not been done.
  /// Afterwards the layers are fixed, and so are the settings that shape the step.
  void compile();

  /// Trains for `epochs`, saving and validating after each. `properties` are [Model] keys.
  /// Throws Error if the loss or a weight stops being finite; the last checkpoint is then still good.
  std::vector<EpochStats> train(const std::vector<std::string>& properties = {},
                                const TrainCallbacks& callbacks = {});
  RunStats evaluate(DatasetMode mode);
  /// Takes any number of samples for each input, and returns f32 N:C:H:W for each last layer.
  std::vector<Array> inference(std::vector<Array> inputs);
  /// The same, with a name for each input to use in messages.
  std::vector<Array> inferenceNamed(std::vector<NamedArray> inputs);

  /// By the file's ending: .bin is nntrainer's format, and anything else is safetensors. Saving is atomic.
  void save(const std::filesystem::path& path);
  /// If it throws, the model is unchanged.
  void load(const std::filesystem::path& path);

  /// "layer:weight", in the order of a .bin file.
  std::vector<std::string> weightNames();
  Array getWeight(const std::string& name);
  void setWeight(const std::string& name, const Array& values);

  const Optimizer* optimizer() const { return optimizer_.get(); }
  const std::shared_ptr<Dataset>& dataset(DatasetMode mode) const {
    return datasets_[static_cast<size_t>(mode)];
  }
  /// Everything that has been set, as the sections of an INI file.
  Description description() const;
  /// The compiled form, for tools that look inside.
  Runner& runner();

 private:
  void startRun(const Samples* validation);

  std::vector<std::shared_ptr<Layer>> layers_;
  std::shared_ptr<Optimizer> optimizer_;
  std::array<std::shared_ptr<Dataset>, 3> datasets_;
  std::unique_ptr<Runner> runner_;
  /// Files that hold this run's own state, and so may be replaced.
  std::vector<std::filesystem::path> ownFiles_;
};

/// `properties` are [Model] keys.
std::unique_ptr<Model> createModel(const std::vector<std::string>& properties = {});

/// "train_set", "valid_set" or "test_set".
std::string sectionName(DatasetMode mode);

}  // namespace trestle
