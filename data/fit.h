// Matches arrays to a model's fields: which shapes fit, what is a pixel and what is a class id.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/samples.h"
#include "tensor/array.h"

namespace trestle {

struct SharedArray {
  std::string name;  ///< For messages.
  TensorType type;
  std::shared_ptr<const std::byte> values;
  /// Too large to convert at once.
  bool onDisk = false;
};

SharedArray share(std::string name, Array array);

/// Whether the arrays must have a batch axis with at least one sample on it.
enum class Batching : uint8_t { required, optional };

/// Whether it is the label of a softmax or a sigmoid.
bool takesProbabilities(const Field& field);
/// Throws if it is, and a value is not from 0 to 1.
void checkProbabilities(const std::string& name, std::span<const float> values, const Field& field,
                        int64_t firstSample = 0);

/// Takes an array for each field. One that is already in its column's form is shared, not copied.
std::unique_ptr<Samples> fitArrays(const std::vector<SharedArray>& arrays, const std::vector<Field>& fields,
                                   Batching batching);

}  // namespace trestle
