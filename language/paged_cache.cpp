#include "language/paged_cache.h"

#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"
#include "language/plans.h"

namespace trestle {

Tensor PagedDecoding::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                             const Attending& how) {
  const std::shared_ptr<Variable> keys = nextVariable(key);
  const std::shared_ptr<Variable> values = nextVariable(value);
  const Past past{reshape(keys->tensor(), {-1, key.size(1), cache_.pageRows, key.size(3)}),
                  reshape(values->tensor(), {-1, key.size(1), cache_.pageRows, value.size(3)}), pages_,
                  squeeze(slice(places, 1, 0, 1), 1)};
  const Tensor rows = transpose(cacheRows(past, places));
  overwrite(program_, keys, rows, transpose(cast(key, keys->type.dtype), 1, 2));
  overwrite(program_, values, rows, transpose(cast(value, keys->type.dtype), 1, 2));
  const Tensor y = cachedAttention(query, key, value, past, how);
  return keys->context.isHost() ? cast(y, DType::f32) : y;
}

std::shared_ptr<Variable> PagedDecoding::nextVariable(const Tensor& heads) {
  if (used_ == cache_.variables.size()) {
    const DType dtype =
        contextOf(heads.node()).isHost() ? cache_.hostType : SiteScope::current()->productType;
    const Dims pages{cache_.pages, heads.size(1), cache_.pageRows};
    cache_.variables.push_back(std::make_shared<Variable>("the cache of " + SiteScope::current()->layer,
                                                          TensorType{dtype, {pages.count(), heads.size(3)}}));
  }
  return cache_.variables[used_++];
}

}  // namespace trestle
