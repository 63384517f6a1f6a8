// Convolutions over any number of axes. One axis is an image of one row; past two, the first is taken a tap
// at a time.
#include "convert/onnx/ops/ops.h"
#include "graph/ops/conv.h"

namespace trestle::onnx {
namespace {

using Slides = std::span<const Slide>;

Dims kernelOf(const Call& c) { return c[1].shape().slice(std::min(2, c[1].rank()), c[1].rank()); }

/// [B, C, D, ...] as [B * D, C, ...], and back.
Tensor depthInBatch(const Tensor& x) {
  return reshape(moveAxis(x, 2, 1), Dims{x.size(0) * x.size(2), x.size(1)} + x.shape().slice(3, x.rank()));
}
Tensor depthOutOfBatch(const Tensor& x, int64_t depth) {
  return moveAxis(reshape(x, Dims{-1, depth} + x.shape().slice(1, x.rank())), 1, 2);
}

/// Adds up what `convolve` gives for each tap along the first axis, from its weights and its places.
Tensor sumOverTaps(const Tensor& w, const Slide& slide,
                   const std::function<Tensor(const Tensor& w, const Tensor& places)>& convolve) {
  Tensor total;
  for (int64_t tap = 0; tap < checkRange("a window's depth", slide.size, 1, 1024); ++tap) {
    const Tensor y = convolve(squeeze(slice(w, 2, tap, tap + 1), 2),
                              counting(slide.steps, (tap * slide.dilation) - slide.before, slide.stride));
    total = total ? total + y : y;
  }
  return total;
}

Tensor convolve(const Tensor& x, const Tensor& w, Slides slides, int64_t groups) {
  if (slides.size() <= 2) {
    const Tensor y = conv2d(asImage(x), asImage(w), windowOf(slides), groups);
    return x.rank() == 3 ? squeeze(y, 2) : y;
  }
  return sumOverTaps(w, slides[0], [&](const Tensor& tap, const Tensor& places) {
    return depthOutOfBatch(convolve(depthInBatch(gather(x, places, 2)), tap, slides.subspan(1), groups),
                           places.count());
  });
}

/// The transpose, with `steps` the input's size. Its padding may be negative.
Tensor spread(const Tensor& x, const Tensor& w, Slides slides, int64_t groups) {
  if (slides.size() > 2) {
    const Slide& slide = slides[0];
    const int64_t size = ((slide.steps - 1) * slide.stride) + slide.extent() - slide.before - slide.after;
    return sumOverTaps(w, slide, [&](const Tensor& tap, const Tensor& places) {
      const Tensor y = depthOutOfBatch(spread(depthInBatch(x), tap, slides.subspan(1), groups), slide.steps);
      return scatterAdd(y, places, 2, checkRange("the output's size", size, 1));
    });
  }
  std::vector<Slide> inside(slides.begin(), slides.end());
  for (Slide& slide : inside) {
    slide.before = std::max<int64_t>(slide.before, 0);
    slide.after = std::max<int64_t>(slide.after, 0);
  }
  // ONNX has the input's channels first.
  const Tensor filter = asImage(w);
  const Tensor swapped =
      transpose(reshape(filter, {groups, filter.size(0) / groups, filter.size(1), -1}), 1, 2);
  Tensor y = conv2dTranspose(asImage(x),
                             reshape(swapped, {groups * filter.size(1), -1, filter.size(2), filter.size(3)}),
                             windowOf(inside), groups);
  if (x.rank() == 3) y = squeeze(y, 2);
  for (int i = 0; i < std::ssize(slides); ++i)
    y = padded(y, 2 + i, inside[i].before - slides[i].before, inside[i].after - slides[i].after);
  return y;
}

Tensors withBias(const Call& c, const Tensor& y) {
  return {c.has(2) ? y + cast(along(y, 1, c[2]), y.dtype()) : y};
}

int64_t groupsIn(const Call& c) { return checkRange("group", c.integer("group", 1), 1); }

Tensors convolution(const Call& c) {
  return withBias(c, convolve(c[0], c[1], slidesOf(c, kernelOf(c)), groupsIn(c)));
}

Tensors transposedConvolution(const Call& c) {
  std::vector<Slide> slides = statedSlides(c, kernelOf(c));
  const std::string automatic = c.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  const List extra = c.integers("output_padding", List(slides.size(), 0));
  const List sizes = c.integers("output_shape", List(slides.size(), 0));
  for (size_t i = 0; i < slides.size(); ++i) {
    Slide& slide = slides[i];
    slide.steps = checkRange("the input's size", c[0].size(2 + static_cast<int>(i)), 1);
    checkRange("output_padding", extra[i], 0);
    if (c.has("output_shape") || automatic.starts_with("SAME")) {
      const int64_t size =
          c.has("output_shape") ? checkRange("output_shape", sizes[i], 1) : slide.steps * slide.stride;
      const int64_t total = ((slide.steps - 1) * slide.stride) + slide.extent() + extra[i] - size;
      slide.before = std::max<int64_t>(automatic == "SAME_UPPER" ? total / 2 : total - (total / 2), 0);
      slide.after = total - slide.before;
    }
    slide.after -= extra[i];
  }
  return withBias(c, spread(c[0], c[1], slides, groupsIn(c)));
}

/// Adds the columns [B, C * taps, windows] onto their windows in an image, one axis at a time.
Tensors columnsToImage(const Call& c) {
  const Dims sizes = toDims(c.list(1));
  const Dims kernel = toDims(c.list(2));
  if (c[0].rank() != 3 || sizes.size() != kernel.size())
    throw InputError("{} does not fit an image of {}", toString(c[0].type()), toString(sizes));
  for (const int64_t size : sizes + kernel) checkRange("a size", size, 1);
  Call onImage = c;
  onImage.inputs[0] = placeholder({c[0].dtype(), Dims{c[0].size(0), c[0].size(1) / kernel.count()} + sizes});
  const std::vector<Slide> slides = slidesOf(onImage, kernel);
  Dims steps;
  for (const Slide& slide : slides) steps.push_back(slide.steps);
  Tensor y = reshape(c[0], onImage[0].shape().slice(0, 2) + kernel + steps);
  // Each round joins the first axis of taps that is left with its axis of steps.
  for (int i = 0; i < sizes.size(); ++i) {
    y = moveAxis(y, 2 + sizes.size(), 2 + i);
    y = reshape(y, y.shape().slice(0, 2 + i) + Dims{steps[i] * kernel[i]} + y.shape().slice(4 + i, y.rank()));
    y = scatterAdd(y, reshape(slides[i].taps(), {-1}), 2 + i, sizes[i]);
  }
  return {y};
}

}  // namespace

Rules convolutionRules() {
  return {{"Col2Im", columnsToImage, 1},
          {"Conv", convolution, Rule::none, true},
          {"ConvTranspose", transposedConvolution, Rule::none, true}};
}

}  // namespace trestle::onnx
