// A trained model on new files, with the class names, columns and normalisation that it was trained with.
#pragma once

#include "model/model.h"

namespace trestle {

struct Guess {
  std::string name;
  /// A probability, or the output itself if the model does not end in a softmax or a sigmoid.
  float value = 0;
};

/// One output of a model, for many samples.
struct Prediction {
  std::string layer;
  /// f32 N:C:H:W.
  Array values;
  /// Whether a sample's values are for classes, and whether they are probabilities.
  bool classifies = false;
  bool probabilities = false;
  /// Of the classes, or else of the columns that were the labels. It may be short, or empty.
  std::vector<std::string> names;

  /// The best first. A single sigmoid unit gives two classes. Empty unless it classifies.
  std::vector<Guess> likeliest(int64_t sample, int64_t count = 1) const;
};

struct Predictions {
  /// Where each sample came from: "photo.jpg", "table.csv:2" or "sample 0".
  std::vector<std::string> samples;
  std::vector<Prediction> outputs;
};

/// Takes any number of PNG, JPEG or BMP images, or one table (.csv, .tsv or .txt), or a .npy array for each
/// input.
Predictions predict(Model& model, const std::vector<std::filesystem::path>& files);
/// The samples that it takes from them.
std::unique_ptr<Samples> openInputs(Model& model, const std::vector<std::filesystem::path>& files);

struct Confusion {
  std::vector<std::string> classes;
  /// counts[a][p] samples of class a were taken for class p.
  std::vector<std::vector<int64_t>> counts;
};

/// Of the first label. Throws InputError unless that has one class at a time.
Confusion confusionMatrix(Model& model, DatasetMode mode);

}  // namespace trestle
