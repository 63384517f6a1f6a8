#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/biased_attention.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/classes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/rotary_scaling.h"
#include "graph/ops/shape.h"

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

/// Where the fifth input is positive, keys are hidden by `mask`.
Case biased(const std::string& name, const Dims& query, const Dims& value, const Dims& bias, double mask) {
  return {"biased_attention_" + name,
          {{query}, {value.with(3, query[3])}, {value}, {bias}, {bias, -1, 2, 1, DType::i32}},
          [=](const Tensors& x) -> Tensors {
            const auto hide = [&](Scalar bias, Scalar hidden) { return select(hidden > 0, mask, bias); };
            const Tensor masked = mapAs({computeType(x[3].dtype()), bias}, hide, x[3], x[4]);
            return {biasedAttention(x[0], x[1], x[2], 0.4, masked)};
          },
          false};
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

/// As a layer has it: the three parts side by side in each position, and so too their gradients.
Case joinedHeads(int64_t samples, int64_t heads, int64_t groups) {
  constexpr int64_t length = 72;
  constexpr int64_t width = 16;
  return {fmt::format("attention_joined_{}:{}:{}", samples, heads, groups),
          {{{samples, length, (heads + (2 * groups)) * width}}},
          [=](const Tensors& x) -> Tensors {
            Tensors parts = split(x[0], {heads * width, groups * width, groups * width}, 2);
            for (Tensor& part : parts) part = transpose(reshape(part, {samples, length, -1, width}), 1, 2);
            const Tensor y = attention(parts[0], parts[1], parts[2], {.scale = 1, .causal = true});
            return {reshape(transpose(y, 1, 2), {samples, length, -1})};
          },
          false};
}

Case rotary(const std::string& name, int axis, Pairing pairing) {
  return {"rotate_" + name, {{{2, 5, 3, 12}}}, [=](const Tensors& x) -> Tensors {
            return {rotate(x[0], axis, pairing, 100), rotate(x[0], axis, pairing, 100, {}, 0.1)};
          }};
}

Case rotaryAt(const std::string& name, Pairing pairing, const RotaryScaling& scaling) {
  return {"rotate_at_places_" + name,
          {{{2, 3, 2, 44}}, {{2, 3}, 0, 12, 1, DType::i32}},
          [=](const Tensors& x) -> Tensors {
            return {rotate(x[0], 1, pairing, 100, cast(x[1], DType::i64), {}, scaling)};
          },
          false};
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
    cached("long_chunk", {1, 3, 70, 32}, {30, 1, 16, 32}, 12, 100),
    attending("cached", {2, 2, 40, 32}, {2, 1, 104, 32}, {.scale = 1, .causal = true}),
    attending("cached_window", {1, 2, 40, 32}, {1, 2, 104, 32}, {.scale = 1, .causal = true, .window = 3}),
    attending("cached_padded", {4, 1, 20, 32}, {4, 1, 40, 32}, {.scale = 1, .causal = true}, true),
    attending("long_cross_padded", {40, 1, 33, 8}, {40, 1, 18, 8}, {}, true),
    attending("window_padded", {5, 2, 70, 16}, {5, 2, 70, 16}, {.causal = true, .window = 5}, true),
    attending("both_ways", {1, 2, 90, 16}, {1, 2, 90, 16}, {.window = 4}),
    attending("wide_heads", {1, 2, 66, 144}, {1, 1, 66, 144}, {.scale = 0.2, .causal = true}),
    attending("blind_queries", {1, 1, 100, 8}, {1, 1, 20, 8}, {.scale = -1, .causal = true}),
    attending("heads_of_64", {1, 2, 256, 64}, {1, 2, 256, 64}, {.scale = 0.5, .causal = true}),
    attending("heads_of_64_padded", {5, 1, 70, 64}, {5, 1, 100, 64}, {.scale = 0.5, .window = 20}, true),
    attending("heads_of_128", {1, 2, 150, 128}, {1, 1, 150, 128},
              {.scale = 0.3, .causal = true, .window = 70}),
    attending("unequal_heads", {2, 2, 67, 24}, {2, 1, 130, 88}, {.scale = 0.3}),
    attending("narrower_values", {1, 1, 64, 40}, {1, 1, 128, 8}, {.scale = 0.3, .causal = true}),
    biased("by_key", {3, 2, 70, 8}, {3, 2, 37, 8}, {3, 1, 1, 37}, -1e38),
    biased("by_head", {2, 4, 67, 16}, {2, 2, 70, 5}, {1, 4, 67, 70}, -HUGE_VAL),
    biased("blind_queries", {2, 1, 20, 4}, {2, 1, 2, 4}, {2, 1, 20, 2}, -HUGE_VAL),
    joinedHeads(2, 4, 2),
    joinedHeads(1, 1, 1),
    rotary("adjacent", 2, Pairing::adjacent),
    rotary("halves", 1, Pairing::halves),
    rotaryAt("adjacent", Pairing::adjacent, {8, 1, 4, 64}),
    rotaryAt("halves", Pairing::halves, {}),
    {"class_entropy",
     {{{3, 7, 19}, -6, 6}, {{3, 7, 1}, -2, 18, 1, DType::i32}},
     [](const Tensors& x) -> Tensors { return {classEntropy(x[0], x[1]), oneHot(x[1], 19) * x[0]}; }},
    {"class_entropy_long_rows",
     {{{133, 8264}, -6, 6}, {{133, 1}, -300, 8263, 1, DType::i32}},
     [](const Tensors& x) -> Tensors { return {classEntropy(x[0], x[1])}; },
     false},
    {"class_entropy_in_chunks",
     {{{3, 7, 2}}, {{19, 2}}, {{3, 7, 1}, -2, 18, 1, DType::i32}},
     [](const Tensors& x) -> Tensors {
       const Tensor capped = map([](Scalar s) { return 3 * tanh(s); }, matmul(x[0], transpose(x[1])));
       return {classifyInChunks(classEntropy(capped, x[2]), 1)};
     }},
});

}  // namespace
}  // namespace trestle::conformance
