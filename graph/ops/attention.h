// Scaled dot-product attention. A kernel for it need never hold a whole matrix of scores.
#pragma once

#include "graph/op.h"

namespace trestle {

/// (query, key, value, perhaps lengths) -> (y, the log of each row's sum of exponentials, in the compute
/// type). The attributes are those of Attending.
extern const Op attentionOp;
/// (dy, y, that log, and the inputs above) -> (dquery, dkey, dvalue).
extern const Op attentionGradOp;

/// Which keys a query sees. The last query stands at the last key, so earlier keys can come from a cache.
struct Attending {
  /// Multiplies the scores.
  double scale = 1;
  /// No later key.
  bool causal = false;
  /// If not 0, only keys that are fewer than this many places away.
  int64_t window = 0;

  static Attending of(const Attrs& attrs);
};

/// query [B, heads, Q, D], key [B, groups, K, D] and value [B, groups, K, E] give [B, heads, Q, E].
/// Consecutive heads share a group. `lengths` has an integer for each sample, and hides the keys from there
/// on. A query that sees no key gives zeros.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Attending& how,
                 const Tensor& lengths = {});

enum class Pairing : uint8_t {
  adjacent,  ///< Columns 2i and 2i + 1.
  halves,    ///< Columns i and i + D / 2.
};
/// Rotary embedding: turns pair i of the last axis by t / base^(2i / D), where t is the place along `axis`.
/// If there are `places`, i64 [samples, size of that axis], they give t instead.
/// With a `normEpsilon`, the same pass divides by the root of that plus the mean square along the last axis.
Tensor rotate(const Tensor& x, int axis, Pairing pairing, double base, const Tensor& places = {},
              std::optional<double> normEpsilon = {});

}  // namespace trestle
