#include "graph/ops/attention.h"

#include <numbers>

#include "graph/error.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/rotary_scaling.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// [B, heads, ...] as [B, groups, heads / groups, ...].
Tensor grouped(const Tensor& x, int64_t groups) {
  return reshape(x, {x.size(0), groups, x.size(1) / groups, x.size(2), x.size(3)});
}

/// The inputs of attentionOp by groups, and their scores: minus infinity where a key is hidden.
struct Scores {
  Scores(const Tensors& in, const Attrs& attrs)
      : groups(in[1].size(1)),
        query(grouped(in[0], groups)),
        key(unsqueeze(in[1], 2)),
        value(unsqueeze(in[2], 2)),
        how(Attending::of(attrs)) {
    const Tensor products = matmul(query, transpose(key));
    const auto keys = static_cast<double>(key.size(3));
    const auto score = [&](Scalar product, Scalar length) {
      const Scalar ahead = indexAlong(-1) - indexAlong(-2) - (keys - static_cast<double>(query.size(3)));
      Scalar result = product * how.scale;
      if (how.causal) result = select(ahead > 0, -HUGE_VAL, result);
      if (how.window > 0) result = select(abs(ahead) < static_cast<double>(how.window), result, -HUGE_VAL);
      return in.size() > 3 ? select(indexAlong(-1) < length, result, -HUGE_VAL) : result;
    };
    all = mapAs({computeType(products.dtype()), products.shape()}, score, products,
                in.size() > 3 ? reshape(in[3], {query.size(0), 1, 1, 1, 1}) : products);
  }

  Tensor weights(const Tensor& logTotal) const {
    return map([](Scalar score, Scalar logTotal) { return exp(score - logTotal); }, all, logTotal);
  }

  int64_t groups;
  Tensor query;
  Tensor key;
  Tensor value;
  Attending how;
  Tensor all;
};

void check(const Tensors& in) {
  const Tensor& query = in[0];
  const Tensor& key = in[1];
  const Tensor& value = in[2];
  const bool fits = query.rank() == 4 && key.rank() == 4 && value.rank() == 4 && isFloat(query.dtype()) &&
                    key.shape().slice(0, 3) == value.shape().slice(0, 3) && key.size(0) == query.size(0) &&
                    key.size(3) == query.size(3) && key.size(1) > 0 && key.size(2) > 0 &&
                    query.size(1) % key.size(1) == 0;
  if (!fits) {
    throw InputError(
        "the query {}, key {} and value {} are not [B, heads, Q, D], [B, groups, K, D] and [B, groups, K, E]",
        toString(query.type()), toString(key.type()), toString(value.type()));
  }
  if (in.size() > 3 && in[3].count() != query.size(0))
    throw InputError("there are {} lengths for {} samples", in[3].count(), query.size(0));
}

Tensors defineAttention(const Tensors& in, const Attrs& attrs) {
  check(in);
  const Scores scores(in, attrs);
  // Where a query sees nothing, both are 0, and so every weight is exp(-infinity).
  const Tensor largest = map([](Scalar largest) { return select(equal(largest, -HUGE_VAL), 0, largest); },
                             max(scores.all, {-1}));
  const Tensor logTotal =
      map([](Scalar largest, Scalar total) { return largest + log(select(equal(total, 0), 1, total)); },
          largest, sum(scores.weights(largest), {-1}));
  const Tensor y = matmul(cast(scores.weights(logTotal), in[2].dtype()), scores.value);
  return {reshape(cast(y, in[0].dtype()), in[0].shape().with(3, in[2].size(3))),
          reshape(logTotal, in[0].shape().with(3, 1))};
}

/// With p the weights: the scores' gradient is p * (dy x value - the row's sum of dy * y).
Tensors defineAttentionGrad(const Tensors& in, const Attrs& attrs) {
  const Tensors inputs = part(in, 3);
  const Scores scores(inputs, attrs);
  const DType dtype = inputs[0].dtype();
  const Tensor dy = grouped(in[0], scores.groups);
  const Tensor weights = scores.weights(grouped(in[2], scores.groups));
  const Tensor inner =
      sum(mapAs({weights.dtype(), dy.shape()}, std::multiplies(), dy, grouped(in[1], scores.groups)), {-1});
  const auto formula = [&](Scalar p, Scalar pull, Scalar inner) {
    return p * (pull - inner) * scores.how.scale;
  };
  const Tensor slopes =
      mapAs({dtype, weights.shape()}, formula, weights, matmul(dy, transpose(scores.value)), inner);
  // The heads of a group are one tall matrix, so the product sums over them.
  const auto stacked = [&](const Tensor& x) {
    return reshape(x, {x.size(0), scores.groups, x.size(2) * x.size(3), x.size(4)});
  };
  return {reshape(cast(matmul(slopes, scores.key), dtype), inputs[0].shape()),
          cast(matmul(transpose(stacked(slopes)), stacked(scores.query)), dtype),
          cast(matmul(transpose(stacked(cast(weights, dtype))), stacked(dy)), dtype)};
}

/// The operands of a rotation, with the last axis as two: which pair, and which of its members. The inputs
/// are x and perhaps places. Attributes: `axis`, counted from the end; `halves`; `base`; and `sign`, of the
/// angles.
struct Rotation {
  Rotation(const Tensors& in, const Attrs& attrs)
      : memberAxis(attrs.integer("halves") != 0 ? -2 : -1), shape(in[0].shape()) {
    const Tensor& x = in[0];
    const int64_t width = x.size(-1);
    if (!isFloat(x.dtype()) || width % 2 != 0)
      throw InputError("needs floats with an even last axis, not {}", toString(x.type()));
    const auto axis = static_cast<int>(attrs.integer("axis"));
    const int pairAxis = -3 - memberAxis;
    shape.push_back(0);
    shape = shape.with(memberAxis, 2).with(pairAxis, width / 2);
    const auto table = [&](Scalar (*function)(Scalar)) {
      const DType dtype = computeType(x.dtype());
      const auto entry = [&](Scalar place) {
        const Scalar pace = exp(indexAlong(pairAxis).to(dtype) *
                                (-2 * std::log(attrs.real("base")) / static_cast<double>(width)));
        return function(place * scaled(pace, attrs) * attrs.real("sign"));
      };
      const Dims rows = in.size() > 1
                            ? Dims::filled(shape.size(), 1).with(0, x.size(0)).with(axis - 1, x.size(axis))
                            : Dims::filled(1 - axis, 1).with(0, x.size(axis));
      const TensorType type{dtype, rows.with(pairAxis, width / 2)};
      return in.size() > 1 ? mapAs(type, entry, reshape(in[1], rows))
                           : mapAs(type, [&] { return entry(indexAlong(axis - 1)); });
    };
    cosines = table(cos);
    sines = table(sin);
  }

  static Scalar scaled(Scalar pace, const Attrs& attrs) {
    if (!attrs.has("factor")) return pace;
    const Scalar turns = pace * (attrs.real("context") / (2 * std::numbers::pi));
    const double few = attrs.real("few_turns");
    const Scalar kept = minimum(maximum((turns - few) / (attrs.real("many_turns") - few), 0), 1);
    return pace * (kept + (1 - kept) / attrs.real("factor"));
  }

  Tensor member(const Tensor& x, int which) const {
    return slice(reshape(x, shape), memberAxis, which, which + 1);
  }
  Scalar turned(Scalar first, Scalar second, Scalar c, Scalar s) const {
    return select(indexAlong(memberAxis), first * s + second * c, first * c - second * s);
  }
  /// Of a * b along the last axis. It has the rotation's domain and operands, and so joins its loop.
  Tensor meanProduct(const Tensor& a, const Tensor& b) const {
    const auto term = [](Scalar a0, Scalar a1, Scalar b0, Scalar b1) { return 0.5 * (a0 * b0 + a1 * b1); };
    return mean(mapAs({cosines.dtype(), shape}, term, member(a, 0), member(a, 1), member(b, 0), member(b, 1)),
                {-2, -1});
  }

  int memberAxis;
  Dims shape;
  Tensor cosines;
  Tensor sines;
};

Attrs reversed(const Attrs& attrs) { return attrs.with("sign", -attrs.real("sign")); }

const Op rotateOp{
    .name = "rotate",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Tensor& x = in[0];
      const Rotation r(in, attrs);
      const auto formula = [&](Scalar x0, Scalar x1, Scalar c, Scalar s) { return r.turned(x0, x1, c, s); };
      return {
          reshape(mapAs({x.dtype(), r.shape}, formula, r.member(x, 0), r.member(x, 1), r.cosines, r.sines),
                  x.shape())};
    },
    .gradient =
        [](const Backward& b) {
          return apply(rotateOp, joined(Tensors{b.upstream[0]}, part(b.inputs, 1)), reversed(b.attrs));
        },
};

/// Also has `epsilon`, and a second output: 1 over the root mean square, which a rotation leaves as it is.
/// The gradient reads y, which attention keeps anyway, and not x.
const Op rotateAndNormOp{
    .name = "rotate_and_norm",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Tensor& x = in[0];
      const Rotation r(in, attrs);
      const Tensor scale =
          map([&](Scalar square) { return 1 / sqrt(square + attrs.real("epsilon")); }, r.meanProduct(x, x));
      const auto formula = [&](Scalar x0, Scalar x1, Scalar c, Scalar s, Scalar scale) {
        return r.turned(x0, x1, c, s) * scale;
      };
      return {reshape(mapAs({x.dtype(), r.shape}, formula, r.member(x, 0), r.member(x, 1), r.cosines, r.sines,
                            scale),
                      x.shape()),
              scale};
    },
    .gradient = [](const Backward& b) -> Tensors {
      if (b.upstream[1]) return {};
      const Tensor& dy = b.upstream[0];
      const Tensor& y = b.outputs[0];
      const Rotation r(b.inputs, reversed(b.attrs));
      const auto formula = [&](Scalar g0, Scalar g1, Scalar y0, Scalar y1, Scalar c, Scalar s, Scalar slope,
                               Scalar scale) {
        return r.turned(g0 - y0 * slope, g1 - y1 * slope, c, s) * scale;
      };
      return {reshape(mapAs({y.dtype(), r.shape}, formula, r.member(dy, 0), r.member(dy, 1), r.member(y, 0),
                            r.member(y, 1), r.cosines, r.sines, r.meanProduct(dy, y), b.outputs[1]),
                      y.shape())};
    },
};

}  // namespace

const Op attentionOp{
    .name = "attention",
    .definition = defineAttention,
    .gradient = [](const Backward& b) -> Tensors {
      if (b.upstream[1]) return {};
      return apply(attentionGradOp, joined(Tensors{b.upstream[0], b.outputs[0], b.outputs[1]}, b.inputs),
                   b.attrs);
    },
};

const Op attentionGradOp{.name = "attention_grad", .definition = defineAttentionGrad};

Attending Attending::of(const Attrs& attrs) {
  return {attrs.real("scale"), attrs.integer("causal") != 0, attrs.integer("window")};
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Attending& how,
                 const Tensor& lengths) {
  if (how.window < 0) throw InputError("attention: the window cannot be {}", how.window);
  Tensors inputs{castForProduct(query), castForProduct(key), castForProduct(value)};
  const DType dtype =
      arithmeticType(promote(promote(inputs[0].dtype(), inputs[1].dtype()), inputs[2].dtype()));
  for (Tensor& input : inputs) input = cast(input, dtype);
  if (lengths) inputs.push_back(reshape(cast(lengths, DType::i64), {lengths.count()}));
  return apply(
      attentionOp, inputs,
      {{"scale", how.scale}, {"causal", static_cast<int64_t>(how.causal)}, {"window", how.window}})[0];
}

Tensor rotate(const Tensor& x, int axis, Pairing pairing, double base, const Tensor& places,
              std::optional<double> normEpsilon) {
  return rotate(x, axis, pairing, base, places, normEpsilon, {});
}

Tensor rotate(const Tensor& x, int axis, Pairing pairing, double base, const Tensor& places,
              std::optional<double> normEpsilon, const RotaryScaling& scaling) {
  axis = checkAxis("rotate", x, axis) - x.rank();
  if (axis == -1 || !(base > 0))
    throw InputError("rotate: needs an axis before the last, and a base above 0");
  const Tensors inputs = places ? Tensors{x, places} : Tensors{x};
  Attrs attrs{{"axis", int64_t{axis}},
              {"halves", static_cast<int64_t>(pairing == Pairing::halves)},
              {"base", base},
              {"sign", 1.0}};
  if (scaling.factor != 1) {
    attrs = attrs.with("factor", scaling.factor)
                .with("few_turns", scaling.fewTurns)
                .with("many_turns", scaling.manyTurns)
                .with("context", scaling.context);
  }
  return normEpsilon ? apply(rotateAndNormOp, inputs, attrs.with("epsilon", *normEpsilon))[0]
                     : apply(rotateOp, inputs, attrs)[0];
}

}  // namespace trestle
