#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "data/samples.h"
#include "formats/safetensors.h"
#include "layers/property.h"
#include "tensor/array.h"

namespace trestle {

/// Where samples come from: a [train_set], [valid_set] or [test_set] section. Nothing is read before `open`.
class Dataset : public Configurable {
 public:
  /// Items between commas, in their own case.
  static Kind<std::vector<std::string>> words();

  Property<bool> shuffle{
      this, "shuffle", unset,
      "Whether each epoch takes the samples in a new order. By default only training does.",
      kinds::boolean()};
  Property<int64_t> bufferSize{this, "buffer_size", "1", "At least this many batches are read ahead.",
                               kinds::integer(1)};
  Property<int64_t> workers{
      this, "workers", unset,
      "Threads that read ahead. By default one, or up to 8 while files are being decoded.",
      kinds::integer(1, 256)};
  Property<int64_t> cacheMib{
      this, "cache_mib", "1024",
      "Memory for the samples of a csv, dir, idx or npy set. What does not fit is read as needed.",
      kinds::integer(0, int64_t{1} << 30)};
  Property<std::vector<std::string>> classes{
      this, "classes", unset, "The names of the first label's classes, in the order of their numbers.",
      words()};
  Property<double> validationSplit{this, "validation_split", unset,
                                   "The share of the training set that is held out as the validation set.",
                                   kinds::number(0, 1, kinds::Ends::low)};
  Property<int64_t> splitSeed{this, "split_seed", "0",
                              "Fixes which samples are held out, whatever the model's seed.",
                              kinds::integer(0)};
  Property<bool> normalize{
      this, "normalize", unset,
      "Measures the training set, and gives each channel or feature mean 0 and deviation 1.",
      kinds::boolean()};
  Property<std::vector<double>> mean{this, "mean", unset,
                                     "Subtracted from inputs: one value, or one for each channel or feature.",
                                     kinds::listOf(kinds::number())};
  Property<std::vector<double>> deviation{this, "std", unset, "Inputs are then divided by this.",
                                          kinds::listOf(kinds::number(1e-30))};
  Property<int64_t> randomCrop{
      this, "random_crop", "0",
      "Training pads each image with this many zeros a side, and crops it back at random.",
      kinds::integer(0)};
  Property<bool> randomFlip{this, "random_flip", "false",
                            "Training mirrors half of the images left to right.", kinds::boolean()};

  int64_t cacheBytes() const { return *cacheMib << 20; }
  /// Whether opening it may tell the names of classes or columns.
  virtual bool hasNames() const { return false; }
  /// `fields` is every model input, then every label. Throws InputError if the data does not fit them or is
  /// empty.
  virtual std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t seed) const = 0;
};

Registry<Dataset>& datasetTypes();

std::unique_ptr<Dataset> createDataset(const std::string& type,
                                       const std::vector<std::string>& properties = {});

/// A data set in memory: an array for each input and each label, with the samples along the first axis.
std::unique_ptr<Dataset> createDataset(std::vector<Array> inputs, std::vector<Array> labels);

/// Fills one sample into zeroed buffers, one for each model input and label, and returns 0; anything else
/// stops the run with an Error. It sets `last` together with an epoch's final sample, and then starts over by
/// itself.
using Generator = std::function<int(float** inputs, float** labels, bool* last)>;

/// The generator runs on a thread of its own, ahead of the model but never past `last`, and is not shuffled.
/// For one that never says `last`, the key `samples` gives the length of an epoch.
std::unique_ptr<Dataset> createDataset(Generator generator, const std::vector<std::string>& properties = {});

/// An array for each field, named for messages. Unlike in a data set there may be no samples, and a single
/// sample may come without a batch axis.
std::unique_ptr<Samples> samplesFromArrays(std::vector<NamedArray> arrays, const std::vector<Field>& fields);

}  // namespace trestle
