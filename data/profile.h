#pragma once

#include <map>

#include "data/samples.h"

namespace trestle {

class Dataset;

/// What the makers of an imported language model say about its text, besides the tokenizer.
struct TextFormat {
  /// Jinja, and the texts of its `bos_token` and `eos_token`.
  std::string chatTemplate;
  std::string bosToken;
  std::string eosToken;
  std::vector<int32_t> endTokens;
  /// Whether a prompt gets the tokenizer's BOS token in front.
  bool startsWithBos = true;

  bool operator==(const TextFormat&) const = default;
};

/// What the training set fixed about one input or label.
struct FieldProfile {
  Names names;
  Scaling scaling;
  TextFormat text;
};

/// What a model knows about the data that it was trained on. It travels in checkpoints.
struct DataProfile {
  /// By the layer's name.
  std::map<std::string, FieldProfile> inputs;
  std::map<std::string, FieldProfile> labels;

  /// The training set for as long as anything has it open, so that it is read once. Not saved.
  std::weak_ptr<const Dataset> source;
  std::weak_ptr<const Samples> samples;

  bool isKnown() const { return !inputs.empty(); }
  bool scales() const;
  /// Empty if nothing is known of the field.
  const FieldProfile& of(const Field& field) const;
  FieldProfile& edit(const Field& field);
};

/// Throws InputError if a name is not UTF-8.
std::string toJson(const DataProfile& profile);
DataProfile profileFromJson(const std::string& text);

}  // namespace trestle
