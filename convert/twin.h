// Whether a model is one that another format can hold: guess that from its keys, describe it, and compare.
#pragma once

#include "layers/layer.h"

namespace trestle {

class Model;

template <class T>
std::optional<T> valueOf(const Layer& layer, const std::string& key, const Kind<T>& kind) {
  const std::string text = layer.getProperty(key);
  return text.empty() ? std::nullopt : kind.parse({key, text});
}

inline int64_t sizeOf(const Layer& layer, const std::string& key, int64_t fallback = 0) {
  return valueOf(layer, key, kinds::integer(1)).value_or(fallback);
}

inline bool isSet(const Layer& layer, const std::string& key) {
  return *valueOf(layer, key, kinds::boolean());
}

/// The model's name for each weight of `twin`. Unless the two make the same ops for inference, adapters
/// apart, it throws InputError with the first layer that differs, the twin's `architecture` and the `remedy`.
std::map<std::string, std::string> matchTwin(Model& model, const Description& twin,
                                             std::string_view architecture, std::string_view remedy);

}  // namespace trestle
