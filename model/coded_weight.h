// A quantised weight as a checkpoint holds it; docs/files.md gives the format.
#pragma once

#include "formats/mapped_safetensors.h"
#include "formats/safetensors.h"
#include "graph/ops/weight_codes.h"

namespace trestle {

struct CodedWeight {
  static CodedWeight encode(const Array& values, const Coding& coding);

  /// As new variables at the current site.
  Coded variables() const;
  /// f32.
  Array values() const;
  /// Of its codes, scales and zero points.
  int64_t bytes() const;
  void addTo(TensorFile& file, const std::string& name) const;

  Coding coding;
  Dims shape;
  /// The codes of all groups, without gaps. A byte fills from its lowest bit.
  std::shared_ptr<const std::byte> packed;
  /// f32 [groups, 1]. The zero points may be a single 0 instead.
  Array scales;
  Array zeros;
};

/// By the weights' names. Throws InputError if one is not whole.
std::map<std::string, CodedWeight> findCodedWeights(const std::map<std::string, StoredTensor>& tensors);

}  // namespace trestle
