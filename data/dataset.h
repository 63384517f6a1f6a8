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
  Property<bool> shuffle{
      this, "shuffle", unset,
      "Whether each epoch takes the samples in a new order. By default only training does.",
      kinds::boolean()};
  Property<int64_t> bufferSize{this, "buffer_size", "1", "At least this many batches are read ahead.",
                               kinds::integer(1)};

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
