// Causal attention for the newest rows of sequences whose earlier keys and values lie in pages of a cache.
#pragma once

#include "graph/ops/attention.h"

namespace trestle {

/// (query, key, value, and the four tensors of a Past) -> y. Attributes: `scale` and `window`.
extern const Op cachedAttentionOp;

struct Past {
  /// [pages, groups, rows of a page, D] and [pages, groups, rows of a page, E].
  Tensor keys;
  Tensor values;
  /// i64 [B, any]: each sample's pages in order. Samples may share one, and one out of range is hidden.
  Tensor pages;
  /// i64 [B]: how many rows each has in them.
  Tensor lengths;
};

/// As `attention`, with as many new keys as queries, and in the cache's dtype. It only reads the cache.
Tensor cachedAttention(const Tensor& query, const Tensor& key, const Tensor& value, const Past& past,
                       const Attending& how);

/// For i64 `places` [B, N], gives [B, groups, N]: the rows of the cache, counted across its pages and groups,
/// that hold them. Negative for a place that is negative or has no page.
Tensor cacheRows(const Past& past, const Tensor& places);

}  // namespace trestle
