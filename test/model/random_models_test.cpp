// Seeded random INI files give the reference engine's loss and gradients on every engine, fused and not.
#include <fmt/core.h>

#include <numeric>
#include <set>

#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "test/support/engines.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

/// Writes the layers of a model, each of which reads the one before it or an earlier one.
class RandomIni {
 public:
  explicit RandomIni(unsigned seed) : random_(seed) {
    const int batch = pick({1, 2, 5, 8, 17});
    text_ = fmt::format("[model]\nbatch_size={0}\n[train_set]\ntype=random\nsamples={0}\n", batch);
    text_ += "[optimizer]\ntype=sgd\nlearning_rate=1\n";
    shape_ = {pick({1, 3, 8, 16}), pick({1, 5, 8, 12}), pick({4, 7, 16, 33})};
    add("input\ninput_shape={}:{}:{}", shape_[0], shape_[1], shape_[2]);
    for (int count = pick({2, 4, 7}); count > 0; --count) pick({true, false}) ? addBranch() : reshape();
    add("flatten");
    add("fully_connected\nunit={}", pick({2, 3, 10}));
    add("{}", pick({"mse", "huber", "cross_softmax", "cross_sigmoid"}));
  }

  const std::string& text() const { return text_; }

 private:
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  const char* activation() {
    return pick({"none", "none", "relu", "gelu", "tanh", "sigmoid", "swish", "mish", "elu", "softmax"});
  }

  /// Returns its name.
  template <class... Arguments>
  std::string add(fmt::format_string<Arguments...> layer, Arguments&&... arguments) {
    text_ +=
        fmt::format("[n{}]\ntype={}\n", ++count_, fmt::format(layer, std::forward<Arguments>(arguments)...));
    return last();
  }
  std::string last() const { return fmt::format("n{}", count_); }

  void addConvolution(int filters, int stride) {
    const int height = pick({1, 2, 3, 3, 5});
    const int width = pick({1, 3, 3});
    const int groups = pick({1, 1, std::gcd(filters, shape_[0])});
    const int dilation = pick({1, 1, 1, 2});
    const bool bare = pick({true, false});
    add("conv2d\nfilters={0}\nkernel_size={1},{2}\nstride={3},{3}\ndilation={4},1\ngroups={5}\n"
        "padding=same\ndisable_bias={6}\nactivation={7}",
        filters, height, width, stride, dilation, groups, bare, activation());
    shape_[0] = filters;
    shrinkBy(stride);
  }

  void addPooling(int stride) {
    const int size = pick({2, 3});
    add("pooling2d\npooling={0}\npool_size={1},{1}\nstride={2},{2}\npadding=same", pick({"max", "average"}),
        size, stride);
    shrinkBy(stride);
  }

  void shrinkBy(int stride) {
    for (const int axis : {1, 2}) shape_[axis] = (shape_[axis] + stride - 1) / stride;
  }

  /// On the rows of all channels as one sequence.
  void addSequenceLayer() {
    add("reshape\ntarget_shape=1:{}:{}", shape_[0] * shape_[1], shape_[2]);
    if (pick({true, false})) {
      add("{}\nunit={}\nreturn_sequences=true", pick({"rnn", "lstm", "gru", "gru\nreset_after=false"}),
          shape_[2]);
    } else {
      const char* heads = pick({"1", "2", "4\nnum_kv_heads=2"});
      const int width = pick({4, 16, 64});
      add("transformer_attention\nnum_heads={}\nhead_dim={}\n{}", heads, width,
          pick({"causal=false", "window=3", "rotary=halves", "rotary=adjacent\nqk_norm=true"}));
    }
    add("reshape\ntarget_shape={}:{}:{}", shape_[0], shape_[1], shape_[2]);
  }

  void keepShape() {
    switch (random_() % 11) {
      case 0:
      case 1: addConvolution(shape_[0], 1); break;
      case 2: addPooling(1); break;
      case 3: add("batch_normalization\nactivation={}", activation()); break;
      case 4: add("layer_normalization\naxis={}", pick({"3", "1", "2,3", "1,2,3"})); break;
      case 5:
        add("{}", pick({"rmsnorm", "prelu", "sin", "dropout\ndropout_rate=0.3", "position_embedding"}));
        break;
      case 6: add("feed_forward\ngated={}", pick({true, false})); break;
      case 7: {
        const std::string first = add("fully_connected\nunit={}\nactivation={}", shape_[2], activation());
        if (pick({true, false})) add("fully_connected\nunit={}\nshared_from={}", shape_[2], first);
        break;
      }
      case 8: {
        const std::string whole = last();
        const std::string gate = add("reduce_mean\nactivation=sigmoid\naxis={}", pick({1, 2, 3}));
        add("multiply\ninput_layers={},{}", whole, gate);
        break;
      }
      default: shape_[0] * shape_[1] <= 40 ? addSequenceLayer() : addConvolution(shape_[0], 1);
    }
  }

  void addBranch() {
    const std::string start = last();
    for (int count = pick({1, 2, 3}); count > 0; --count) keepShape();
    if (const int axis = pick({0, 0, 0, 0, 1, 2, 3}); axis > 0 && isSmall()) {
      add("concat\naxis={}\ninput_layers={},{}", axis, start, last());
      shape_[axis - 1] *= 2;
      return;
    }
    const char* type = pick({"addition", "addition", "subtract", "multiply", "swiglu"});
    add("{}\ninput_layers={},{}\nactivation={}", type, last(), start, activation());
  }

  void reshape() {
    switch (random_() % 6) {
      case 0: {
        const int filters = pick({1, 4, 16, 19, 32});
        addConvolution(filters, isSmall() ? pick({1, 2}) : 2);
        break;
      }
      case 1: addPooling(2); break;
      case 2:
        shape_[2] = isSmall() ? pick({3, 16, 24}) : 3;
        add("fully_connected\nunit={}\nactivation={}", shape_[2], activation());
        break;
      case 3: {
        const auto order = pick<std::array<int, 3>>({{1, 3, 2}, {2, 1, 3}, {3, 1, 2}, {2, 3, 1}});
        add("permute\ndirection={},{},{}", order[0], order[1], order[2]);
        shape_ = {shape_[order[0] - 1], shape_[order[1] - 1], shape_[order[2] - 1]};
        break;
      }
      case 4:
        if (const int axis = pick({0, 1, 2}); shape_[axis] > 2) {
          add("slice\naxis={}\nstart_index=2\nend_index={}", axis + 1, shape_[axis] + 1);
          --shape_[axis];
        }
        break;
      default:
        if (!isSmall()) break;
        add("{}\nkernel_size=2,2",
            pick<std::string>({"upsample2d\nupsample=bilinear", "upsample2d\nupsample=nearest",
                               fmt::format("conv2dtranspose\nstride=2,2\nfilters={}", shape_[0])}));
        shape_ = {shape_[0], 2 * shape_[1], 2 * shape_[2]};
    }
  }

  bool isSmall() const { return shape_[0] * shape_[1] * shape_[2] <= 1024; }

  std::mt19937 random_;
  std::string text_;
  int count_ = 0;
  /// Of the last layer's output.
  std::array<int, 3> shape_{};
};

/// An engine's device with its kernels for the core ops alone, so that every op is a launch of its own.
class Unfused final : public Context {
 public:
  static std::string of(const std::string& engine) {
    static std::set<std::string> registered;
    std::string name = "unfused_" + testName(engine);
    if (registered.insert(name).second)
      Engine::Global().registerContext(name, {[=] { return std::make_unique<Unfused>(engine); }});
    return name;
  }

  explicit Unfused(const std::string& engine) : device_(Engine::Global().getRegisteredContext(engine)) {
    for (const Op* op : {&mapOp, &reduceOp, &matmulOp, &gatherOp, &scatterAddOp}) {
      factory.add(
          *op, {[this](Call& call) { return device_.factory.claim(call); },
                [this](const Call& call, Stream& stream) { return device_.factory.create(call, stream); }});
    }
  }

  std::string detail() const override { return device_.detail(); }
  void* allocate(int64_t bytes) override { return device_.allocate(bytes); }
  void release(void* memory) noexcept override { device_.release(memory); }
  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return device_.createStream(options);
  }
  bool isHost() const override { return device_.isHost(); }
  bool isConcurrent() const override { return device_.isConcurrent(); }
  bool stores(DType dtype) const override { return device_.stores(dtype); }
  bool hasDerivedPrimitives() const override { return device_.hasDerivedPrimitives(); }

 private:
  Context& device_;
};

struct Step {
  double loss = 0;
  /// At a rate of 1, what a step takes from each weight is its gradient.
  std::map<std::string, std::vector<float>> gradients;
};

Step takeStep(const std::string& ini, const std::string& engine, int seed) {
  const TempDir folder;
  const auto model =
      modelFromIni(folder, ini, {"model.engine=" + engine, fmt::format("model.seed={}", seed)});
  Step step;
  for (const std::string& name : model->weightNames())
    step.gradients[name] = model->getWeight(name).toVector();
  step.loss = model->train().back().train.loss;
  for (auto& [name, values] : step.gradients)
    std::ranges::transform(values, model->getWeight(name).toVector(), values.begin(), std::minus());
  return step;
}

double lengthOf(const std::vector<float>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

/// Empty if there is none.
std::string differenceOf(Step step, const Step& expected) {
  if (!(std::abs(step.loss - expected.loss) <= 2e-5 * expected.loss))
    return fmt::format("the loss is {} and not {}", step.loss, expected.loss);
  double largest = 0;
  for (const auto& [name, values] : expected.gradients) largest = std::max(largest, lengthOf(values));
  for (const auto& [name, values] : expected.gradients) {
    std::vector<float>& errors = step.gradients.at(name);
    std::ranges::transform(errors, values, errors.begin(), std::minus());
    // Some gradients cancel to nothing, as a bias's before a norm does, and each new weight is rounded.
    const double floor = (2e-5 * largest) + (1e-7 * std::sqrt(values.size()));
    if (!(lengthOf(errors) <= (3e-4 * lengthOf(values)) + floor))
      return fmt::format("the gradient of {}, of length {}, is off by {}", name, lengthOf(values),
                         lengthOf(errors));
  }
  return "";
}

TRESTLE_ON_EVERY_ENGINE(RandomModels);

TEST_P(RandomModels, HaveTheReferencesLossAndGradients) {
  if (engine() == "reference") GTEST_SKIP() << "the others are compared with it";
  // The other engines spend seconds compiling each model's kernels.
  const unsigned count = (runsSlowTests() ? 12 : 1) * (engine() == "cpu" ? 30 : 1);
  for (unsigned number = 0; number < count; ++number) {
    const std::string ini = RandomIni(number).text();
    const Step expected = takeStep(ini, "reference", 0);
    for (const std::string& name : {engine(), Unfused::of(engine())}) {
      if (differenceOf(takeStep(ini, name, 0), expected).empty()) continue;
      // Rounding can put a value on the other side of a ReLU's kink, but hardly twice.
      EXPECT_EQ(differenceOf(takeStep(ini, name, 1), takeStep(ini, "reference", 1)), "")
          << "model " << number << " on " << name << ":\n"
          << ini;
    }
  }
}

}  // namespace
}  // namespace trestle::test
