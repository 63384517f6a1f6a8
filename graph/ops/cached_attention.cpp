#include "graph/ops/cached_attention.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"

namespace trestle {
namespace {

std::vector<TensorType> inferCached(const Tensors& in, const Attrs& /*attrs*/) {
  const Tensor& query = in[0];
  const Tensor& keys = in[3];
  const auto isHeads = [&](const Tensor& x) { return x.rank() == 4 && x.count() > 0 && isFloat(x.dtype()); };
  const bool fits = std::all_of(in.begin(), in.begin() + 5, isHeads) && keys.size(3) == query.size(3) &&
                    query.size(1) % keys.size(1) == 0 &&
                    in[1].shape() == query.shape().with(1, keys.size(1)) &&
                    in[2].shape() == in[1].shape().with(3, in[4].size(3)) &&
                    in[4].shape().slice(0, 3) == keys.shape().slice(0, 3) && in[4].dtype() == keys.dtype() &&
                    in[5].rank() == 2 && in[5].size(0) == query.size(0) && in[5].size(1) > 0 &&
                    in[6].shape() == Dims{query.size(0)};
  if (!fits) {
    std::vector<std::string> types;
    for (const Tensor& x : in) types.push_back(toString(x.type()));
    throw InputError("the query, key, value, cached keys and values, pages and lengths do not fit: {}",
                     join(types));
  }
  return {{query.dtype(), query.shape().with(3, in[2].size(3))}};
}

/// The keys are the last `reach` rows before the new ones, and then those.
Tensors defineCached(const Tensors& in, const Attrs& attrs) {
  const Past past{in[3], in[4], in[5], in[6]};
  const int64_t samples = in[0].size(0);
  const int64_t groups = in[1].size(1);
  const int64_t fresh = in[0].size(2);
  const int64_t window = attrs.integer("window");
  const int64_t capacity = past.pages.size(1) * past.keys.size(2);
  const int64_t reach = window > 0 ? std::min(window, capacity) : capacity;
  const auto first = static_cast<double>(reach);
  const Tensor places = mapAs(
      {DType::i64, {samples, reach + fresh}},
      [&](Scalar length) { return minimum(length, static_cast<double>(capacity)) - first + indexAlong(-1); },
      unsqueeze(past.lengths, 1));
  const Tensor rows = cacheRows(past, places);
  const auto whole = [&](const Tensor& cache, const Tensor& newest) {
    const Tensor earlier =
        gather(reshape(cache, {-1, cache.size(3)}), reshape(slice(rows, 2, 0, reach), {-1}), 0);
    return concat({reshape(earlier, newest.shape().with(2, reach)), newest}, 2);
  };
  // The heads of a group are one tall matrix.
  const Tensor products =
      matmul(reshape(in[0], {samples, groups, -1, in[0].size(3)}), transpose(whole(past.keys, in[1])));
  const auto score = [&](Scalar product, Scalar row) {
    const Scalar behind = first + indexAlong(-2) % static_cast<double>(fresh) - indexAlong(-1);
    Scalar seen = (behind >= 0) & ((row >= 0) | (indexAlong(-1) >= first));
    if (window > 0) seen = seen & (behind < static_cast<double>(window));
    return select(seen, product * attrs.real("scale"), -HUGE_VAL);
  };
  const Tensor scores =
      mapAs({computeType(products.dtype()), products.shape()}, score, products, unsqueeze(rows, 2));
  const Tensor y = matmul(cast(softmax(scores), in[2].dtype()), whole(past.values, in[2]));
  return {reshape(cast(y, in[0].dtype()), in[0].shape().with(3, in[2].size(3)))};
}

}  // namespace

const Op cachedAttentionOp{.name = "cached_attention", .infer = inferCached, .definition = defineCached};

Tensor cachedAttention(const Tensor& query, const Tensor& key, const Tensor& value, const Past& past,
                       const Attending& how) {
  if (!how.causal || how.window < 0)
    throw InputError("cached_attention: it must be causal, and the window cannot be negative");
  const DType dtype = past.keys.dtype();
  return apply(cachedAttentionOp,
               {cast(query, dtype), cast(key, dtype), cast(value, dtype), past.keys, past.values,
                cast(past.pages, DType::i64), cast(past.lengths, DType::i64)},
               {{"scale", how.scale}, {"window", how.window}})[0];
}

Tensor cacheRows(const Past& past, const Tensor& places) {
  const auto size = [](const Tensor& x, int axis) { return static_cast<double>(x.size(axis)); };
  const double pageRows = size(past.keys, 2);
  const Tensor pages = takeAlong(past.pages, map([&](Scalar place) { return place / pageRows; }, places), 1);
  const auto row = [&](Scalar place, Scalar page) {
    const Scalar exists =
        (place >= 0) & (place < size(past.pages, 1) * pageRows) & (page >= 0) & (page < size(past.keys, 0));
    return select(exists, (page * size(past.keys, 1) + indexAlong(-2)) * pageRows + place % pageRows, -1);
  };
  return mapAs({DType::i64, {places.size(0), past.keys.size(1), places.size(1)}}, row, unsqueeze(places, 1),
               unsqueeze(pages, 1));
}

}  // namespace trestle
