#pragma once

#include "api/c/handles.h"
#include "formats/safetensors.h"

namespace trestle::c {

struct TensorsInfo final : Object {
  static constexpr const char* kind = "a tensors info";
  struct Entry {
    std::string name;
    /// B:C:H:W; empty until it is set.
    Dims shape;
  };

  std::vector<Entry> tensors;
};

struct TensorsData final : Object {
  static constexpr const char* kind = "a tensors data";

  std::vector<NamedArray> tensors;
};

/// Each returns a new handle.
void* publishInfo(std::vector<TensorsInfo::Entry> tensors);
void* publishData(std::vector<NamedArray> tensors);

}  // namespace trestle::c
