#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/classes.h"
#include "graph/ops/elementwise.h"

namespace trestle::conformance {
namespace {

/// `query` is [B, heads, Q, D], and `value` [B, groups, K, E].
Case attending(const std::string& name, const Dims& query, const Dims& value, const Attending& how,
               bool padded = false) {
  std::vector<Input> inputs{{query}, {value.with(3, query[3])}, {value}};
  if (padded) inputs.push_back({{query[0]}, 0, static_cast<double>(value[2]), 1, DType::i32});
  return {"attention_" + name, inputs,
          [=](const Tensors& x) -> Tensors {
            return {attention(x[0], x[1], x[2], how, padded ? x[3] : Tensor())};
          },
          query.count() < 2000};
}

/// `cache` is [pages, groups, rows of a page, E]. Some pages and lengths are out of range.
Case cached(const std::string& name, const Dims& query, const Dims& cache, int64_t pages, int64_t window) {
  const Dims key = query.with(1, cache[1]);
  const auto upTo = [](const Dims& shape, int64_t most) {
    return Input{shape, -1, static_cast<double>(most), 1, DType::i32};
  };
  return {"cached_attention_" + name,
          {{query},
           {key},
           {key.with(3, cache[3])},
           {cache.with(3, query[3])},
           {cache},
           upTo({query[0], pages}, cache[0]),
           upTo({query[0]}, (pages * cache[2]) + 1)},
          [=](const Tensors& x) -> Tensors {
            return {cachedAttention(x[0], x[1], x[2], {x[3], x[4], x[5], x[6]}, {0.4, true, window})};
          },
          false};
}

Case rotary(const std::string& name, int axis, Pairing pairing) {
  return {"rotate_" + name, {{{2, 5, 3, 12}}}, [=](const Tensors& x) -> Tensors {
            return {rotate(x[0], axis, pairing, 100)};
          }};
}

const bool added = addCases({
    attending("causal", {2, 3, 7, 8}, {2, 3, 7, 8}, {.scale = 0.5, .causal = true}),
    attending("grouped_window", {1, 4, 150, 16}, {1, 2, 150, 16},
              {.scale = 0.25, .causal = true, .window = 70}),
    attending("cross_padded", {6, 2, 5, 3}, {6, 1, 4, 5}, {}, true),
    attending("both_ways_padded", {3, 1, 131, 5}, {3, 1, 131, 67}, {.window = 9}, true),
    attending("one_query", {2, 2, 1, 80}, {2, 1, 97, 1}, {.scale = -0.3, .causal = true, .window = 40}),
    attending("more_queries_than_keys", {1, 1, 70, 4}, {1, 1, 3, 4}, {.causal = true}),
    cached("step", {5, 3, 1, 64}, {9, 3, 16, 72}, 40, 0),
    cached("chunk", {4, 6, 7, 5}, {6, 2, 3, 19}, 5, 6),
    rotary("adjacent", 2, Pairing::adjacent),
    rotary("halves", 1, Pairing::halves),
    {"class_entropy",
     {{{3, 7, 19}, -6, 6}, {{3, 7, 1}, -2, 18, 1, DType::i32}},
     [](const Tensors& x) -> Tensors { return {classEntropy(x[0], x[1]), oneHot(x[1], 19) * x[0]}; }},
});

}  // namespace
}  // namespace trestle::conformance
