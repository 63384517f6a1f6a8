// Each formula over the large tensors is a single map. Split into several, the backward pass would share
// the forward pass's intermediates, and they would have to be stored instead of recomputed.
#include "graph/ops/norm.h"

#include "graph/error.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

TensorType wide(const Tensor& x) { return {computeType(x.dtype()), x.shape()}; }

Tensor inverseDeviation(const Tensor& variance, double epsilon) {
  return map([&](Scalar v) { return 1 / sqrt(v + epsilon); }, variance);
}

Scalar squaredDistance(Scalar x, Scalar centre) { return (x - centre) * (x - centre); }

/// Only a pooled batch norm has one.
std::optional<Share> shareIn(const Attrs& attrs) {
  if (!attrs.has("share")) return std::nullopt;
  const Dims& share = attrs.dims("share");
  return Share{share[0], share[1], share[2]};
}

/// From each rank's mean and variance, those of the whole batch. Sums of squares would take as few exchanges,
/// but would cancel.
std::pair<Tensor, Tensor> pooled(const Tensor& centre, const Tensor& variance, const Share& share) {
  const Tensor all = allGather(concat({reshape(centre, {1, -1}), reshape(variance, {1, -1})}), share.ranks);
  const Tensor centres = slice(all, 1, 0, 1);
  const auto weighted = [&](Scalar x) {
    const auto count = [&](int64_t rank) {
      return static_cast<double>(Share{rank, share.ranks, share.samples}.count()) /
             static_cast<double>(share.samples);
    };
    const Scalar hasMore =
        (indexAlong(-3) < static_cast<double>(share.samples % share.ranks)).to(centre.dtype());
    return select(hasMore, x * count(0), x * count(share.ranks - 1));
  };
  const Tensor mean = sum(map(weighted, centres), {0});
  const auto spread = [&](Scalar own, Scalar centre, Scalar mean) {
    return weighted(own + squaredDistance(centre, mean));
  };
  return {reshape(mean, centre.shape()),
          reshape(sum(map(spread, slice(all, 1, 1, 2), centres, mean), {0}), centre.shape())};
}

Tensors defineBatchNorm(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  const Dims& axes = attrs.dims("axes");
  // One pass over x gives both moments. Taking them about a sample, not about 0, avoids the cancellation
  // in E[x^2] - E[x]^2 when the mean is large.
  Tensor pivot = x;
  for (const int64_t axis : axes)
    pivot = slice(pivot, static_cast<int>(axis), 0, std::min<int64_t>(x.shape()[axis], 1));
  if (in[1].shape() != pivot.shape() && x.count() > 0) {
    throw InputError("gamma is {} but the statistics are {}", toString(in[1].shape()),
                     toString(pivot.shape()));
  }
  const Tensor shifted = mapAs(wide(x), std::minus(), x, pivot);
  const Tensor first = mean(shifted, axes);
  const Tensor second = mean(shifted * shifted, axes);
  Tensor centre = first + pivot;
  Tensor variance =
      map([](Scalar first, Scalar second) { return maximum(second - first * first, 0); }, first, second);
  if (const auto share = shareIn(attrs)) std::tie(centre, variance) = pooled(centre, variance, *share);
  return {normalize(x, centre, variance, in[1], in[2], attrs.real("epsilon")), centre, variance};
}

Tensors defineLayerNorm(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  const Tensor centre = mean(x, attrs.dims("axes"));
  const Tensor variance = mean(mapAs(wide(x), squaredDistance, x, centre), attrs.dims("axes"));
  return {normalize(x, centre, variance, in[1], in[2], attrs.real("epsilon")), centre, variance};
}

/// With h = dy * gamma and the normalised input u: dx = scale * (h - mean(h) - u * mean(h * u)).
template <bool gammaIsConstantOverAxes>
Tensors defineNormGrad(const Tensors& in, const Attrs& attrs) {
  const Tensor& dy = in[0];
  const Tensor& x = in[1];
  const Tensor& gamma = in[2];
  const Tensor& centre = in[3];
  const Dims& axes = attrs.dims("axes");
  const Tensor scale = inverseDeviation(in[4], attrs.real("epsilon"));
  const auto timesU = [&](const Tensor& t) {
    return mapAs(
        wide(x), [](Scalar t, Scalar x, Scalar centre, Scalar scale) { return t * ((x - centre) * scale); },
        t, x, centre, scale);
  };
  const Tensor dgamma = sumTo(timesU(dy), wide(gamma));
  const Tensor dbeta = sumTo(dy, wide(gamma));

  // In batch norm the two means are the parameters' gradients, scaled, which saves two reductions.
  double share = 1 / static_cast<double>(reducedCount(x.shape(), axes));
  Tensors sums{dbeta, dgamma};
  if (const auto own = shareIn(attrs)) {
    sums = allReduce(sums, own->ranks);
    // The sample that an idle rank runs must get no gradient.
    share *= static_cast<double>(own->count()) / static_cast<double>(own->samples);
  }
  const Tensor h = mapAs(wide(x), std::multiplies(), dy, gamma);
  const Tensor meanH = gammaIsConstantOverAxes ? sums[0] * gamma * share : mean(h, axes);
  const Tensor meanHU = gammaIsConstantOverAxes ? sums[1] * gamma * share : mean(timesU(h), axes);
  const auto formula = [](Scalar dy, Scalar x, Scalar gamma, Scalar centre, Scalar scale, Scalar meanH,
                          Scalar slope) { return scale * (dy * gamma - meanH - (x - centre) * slope); };
  const Tensor dx = mapAs(x.type(), formula, dy, x, gamma, centre, scale, meanH, meanHU * scale);
  return {dx, cast(dgamma, gamma.dtype()), cast(dbeta, gamma.dtype())};
}

/// The named gradient op covers y. If a loss also reads the statistics, the definition is differentiated.
Tensors gradientThrough(const Op& op, const Backward& b) {
  if (std::any_of(b.upstream.begin() + 1, b.upstream.end(),
                  [](const Tensor& g) { return static_cast<bool>(g); }))
    return {};
  Tensors operands{b.upstream[0], b.inputs[0], b.inputs[1]};
  operands.insert(operands.end(), b.outputs.begin() + 1, b.outputs.end());
  return apply(op, operands, b.attrs);
}

// Apart from batch_norm, for which an engine may have a kernel. They have one more attribute, `share`.
const Op pooledBatchNormGradOp{.name = "pooled_batch_norm_grad", .definition = defineNormGrad<true>};
const Op pooledBatchNormOp{
    .name = "pooled_batch_norm",
    .definition = defineBatchNorm,
    .gradient = [](const Backward& b) { return gradientThrough(pooledBatchNormGradOp, b); },
};

Tensors applyNorm(const Op& op, const Tensors& in, Dims axes, double epsilon) {
  if (!isFloat(in[0].dtype()) || in[1].type() != in.back().type()) {
    throw InputError("{}: needs float x, and gamma and beta of one type", op.name);
  }
  for (int64_t& axis : axes) axis = checkAxis(op.name, in[0], axis);
  const Attrs attrs{{"axes", axes}, {"epsilon", epsilon}};
  const ShareScope* scope = ShareScope::current();
  if (&op != &batchNormOp || scope == nullptr || !scope->poolsStatistics || !axes.contains(0))
    return apply(op, in, attrs);
  const auto& [rank, ranks, samples] = scope->share;
  return apply(pooledBatchNormOp, in, attrs.with("share", Dims{rank, ranks, samples}));
}

}  // namespace

const Op batchNormOp{
    .name = "batch_norm",
    .definition = defineBatchNorm,
    .gradient = [](const Backward& b) { return gradientThrough(batchNormGradOp, b); },
};
const Op batchNormGradOp{.name = "batch_norm_grad", .definition = defineNormGrad<true>};

const Op layerNormOp{
    .name = "layer_norm",
    .definition = defineLayerNorm,
    .gradient = [](const Backward& b) { return gradientThrough(layerNormGradOp, b); },
};
const Op layerNormGradOp{.name = "layer_norm_grad", .definition = defineNormGrad<false>};

const Op rmsNormOp{
    .name = "rms_norm",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Tensor& x = in[0];
      if (in[1].rank() == 0 || in[1].size(-1) != x.size(-1) || in[1].count() != x.size(-1)) {
        throw InputError("gamma is {} but x is {}", toString(in[1].shape()), toString(x.shape()));
      }
      const Tensor scale =
          inverseDeviation(mean(mapAs(wide(x), std::multiplies(), x, x), {-1}), attrs.real("epsilon"));
      return {mapAs(
                  x.type(), [](Scalar x, Scalar scale, Scalar gamma) { return x * scale * gamma; }, x, scale,
                  in[1]),
              scale};
    },
    .gradient = [](const Backward& b) { return gradientThrough(rmsNormGradOp, b); },
};

const Op rmsNormGradOp{
    .name = "rms_norm_grad",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const Tensor& dy = in[0];
      const Tensor& x = in[1];
      const Tensor& gamma = in[2];
      const Tensor& scale = in[3];
      const auto product = [](Scalar a, Scalar b, Scalar c) { return a * b * c; };
      const Tensor slope = mean(mapAs(wide(x), product, dy, x, gamma), {-1}) * scale * scale;
      const auto formula = [](Scalar dy, Scalar x, Scalar gamma, Scalar scale, Scalar slope) {
        return scale * (dy * gamma - x * slope);
      };
      const Tensor dx = mapAs(x.type(), formula, dy, x, gamma, scale, slope);
      return {dx, sumTo(mapAs(wide(x), product, dy, x, scale), gamma.type())};
    },
};

Tensor normalize(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& gamma,
                 const Tensor& beta, double epsilon) {
  const auto formula = [](Scalar x, Scalar mean, Scalar scale, Scalar gamma, Scalar beta) {
    return (x - mean) * (scale * gamma) + beta;
  };
  return mapAs(x.type(), formula, x, mean, inverseDeviation(variance, epsilon), gamma, beta);
}

Normalized batchNorm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const Dims& axes,
                     double epsilon) {
  const Tensors outputs = applyNorm(batchNormOp, {x, gamma, beta}, axes, epsilon);
  return {outputs[0], outputs[1], outputs[2]};
}

Tensor layerNorm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const Dims& axes, double epsilon) {
  return applyNorm(layerNormOp, {x, gamma, beta}, axes, epsilon)[0];
}

Tensor rmsNorm(const Tensor& x, const Tensor& gamma, double epsilon) {
  return applyNorm(rmsNormOp, {x, gamma}, {-1}, epsilon)[0];
}

}  // namespace trestle
