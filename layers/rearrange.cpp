// The layers that only move or pick values.
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class AlongAxis : public Layer {
 protected:
  int axis() const { return static_cast<int>(*axis_); }

 private:
  Property<int64_t> axis_{this, "axis", required, "1 is C, 2 is H and 3 is W.", kinds::integer(1, 3)};
};

class Split final : public AlongAxis {
  static constexpr int64_t mostParts = 100000;
  Property<int64_t> parts_{this, "split_number", unset, "How many; by default the size of the axis.",
                           kinds::integer(1, mostParts)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const int64_t size = inputs[0].size(axis());
    const int64_t parts = parts_.valueOr(size);
    if (size % parts != 0 || parts > mostParts)
      throw InputError("cannot split axis {} of {} into {} equal parts", axis(), sampleText(inputs[0]),
                       parts);
    Tensors outputs;
    for (int64_t start = 0; start < size; start += size / parts)
      outputs.push_back(slice(inputs[0], axis(), start, start + size / parts));
    return outputs;
  }
};

class Slice final : public AlongAxis {
  Property<int64_t> start_{this, "start_index", required, "The first to keep, counted from 1.",
                           kinds::integer(1)};
  Property<int64_t> end_{this, "end_index", required, "The first not to keep, counted from 1.",
                         kinds::integer(2)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const int64_t size = inputs[0].size(axis());
    if (*end_ <= *start_ || *end_ > size + 1)
      throw end_.error(fmt::format("it must be above start_index, and at most {} for {}", size + 1,
                                   sampleText(inputs[0])));
    return {slice(inputs[0], axis(), *start_ - 1, *end_ - 1)};
  }
};

class Gather final : public AlongAxis {
  Arity inputCount() const override { return {2, 2}; }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    return {takeAlong(inputs[0], pass.ids(inputs[1], inputs[0].size(axis())), axis())};
  }
};

class Permute final : public Layer {
  Property<std::vector<int64_t>> direction_{this, "direction", required,
                                            "For each axis of the output, that of the input.",
                                            kinds::listOf(kinds::integer(1, 3))};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const std::vector<int64_t>& axes = *direction_;
    if (!std::ranges::is_permutation(axes, Dims{1, 2, 3}))
      throw direction_.error("expected 1, 2 and 3 in some order");
    return {permute(inputs[0], {0, axes[0], axes[1], axes[2]})};
  }
};

class Transpose final : public Layer {
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {permute(inputs[0], {0, 2, 1, 3})};
  }
};

class ChannelShuffle final : public Layer {
  Property<int64_t> groups_{this, "split_number", required, "The number of groups.", kinds::integer(1)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(1) % *groups_ != 0)
      throw groups_.error(fmt::format("it must divide the {} channels", x.size(1)));
    const Tensor grouped = reshape(x, {x.size(0), *groups_, x.size(1) / *groups_, x.size(2), x.size(3)});
    return {reshape(permute(grouped, {0, 2, 1, 3, 4}), x.shape())};
  }
};

class Identity final : public Layer {
  Arity inputCount() const override { return {1, many}; }
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override { return inputs; }
};

const bool registered =
    layerTypes().add<Split>("split", "Cuts an axis into equal parts, one for each output.") &&
    layerTypes().add<Slice>("slice", "Keeps a range of one axis.") &&
    layerTypes().add<Gather>(
        "gather", "Picks from the first input, along one axis, at the places that the second gives.") &&
    layerTypes().add<Permute>("permute", "Reorders C, H and W.") &&
    layerTypes().add<Transpose>("transpose", "Swaps C and H.") &&
    layerTypes().add<ChannelShuffle>("channel_shuffle", "Interleaves equal groups of channels.") &&
    layerTypes().add<Identity>("identity", "Each input gives an output with the same values.");

}  // namespace
}  // namespace trestle
