// How layers that know about places are traced for a few rows of sequences whose earlier rows are done.
#pragma once

#include <set>

#include "graph/ops/attention.h"

namespace trestle {

/// Only a layer that looks along H needs this. One that treats its rows apart is traced as it always is.
class Decoding {
 public:
  Decoding(Tensor places, int64_t context) : places(std::move(places)), context(context) {}
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;
  virtual ~Decoding() = default;

  /// As `attention`, and causal, with the keys and values of the earlier rows before these.
  virtual Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                        const Attending& how) = 0;

  /// i64 [B, H]: where each row stands in its sequence.
  const Tensor places;
  /// What H is in training.
  const int64_t context;
  /// The layers that see whole sequences, as an encoder's do, and so are not given this.
  std::set<std::string> bystanders;
};

}  // namespace trestle
